// Matrix products: any number of tokens times one panel.
#pragma once

#include "kernels/tiles.h"

namespace native {
namespace {

// Where a tile's results go: the first `rows` of the panel, for each of its tokens.
struct TileOutput {
  Rows out;
  const float* bias;
  int rows;

  // Called as a tile begins, so that its stores do not stall the next tile.
  void prefetch(int tokens) const {
    for (int t = 0; t < tokens; ++t) {
      for (int row = 0; row < kPanelRows; row += 16) __builtin_prefetch(out[t] + row, 1);
    }
  }

  template <int kTokens>
  NATIVE_INLINE void write(const Sums<kTokens>& sums) const {
    const Rows to = out;
    NATIVE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const VectorSlice at{.first = v * kLanes, .count = rows - (v * kLanes)};
      const Floats offset = bias != nullptr ? at.read(bias) : Floats{};
      NATIVE_UNROLL
      for (int t = 0; t < kTokens; ++t) at.write(to[t], sums[t][v] + offset);
    }
  }
};

template <class Product, int kTokens>
__attribute__((noinline)) void float_tile(const std::byte* panel, const std::byte* x, int chunks,
                                          Prefetcher prefetcher, const TileOutput& output) {
  Sums<kTokens> sums = {};
  for (int chunk = 0; chunk < chunks; ++chunk) {
    multiply_floats<Product, kTokens>(sums, panel, x, kChunk / 2, prefetcher);
    panel += Product::chunk_weight_bytes;
    x += kTokens * chunk_bytes(Product::input);
  }
  output.write<kTokens>(sums);
}

template <Codes kCodes, int kColumns, int kTokens, bool kBounded = false>
__attribute__((noinline)) void integer_tile(const Layout& layout, const std::byte* codes,
                                            PanelScales scales, const std::byte* input,
                                            Prefetcher prefetcher, const TileOutput& output) {
  const auto* x = reinterpret_cast<const Int8Block<kColumns>*>(input);
  const int blocks = kColumns == kChunk ? layout.input_group() / kChunk : 1;
  Sums<kTokens> totals = {};
  for (int column = 0; column < layout.columns; scales.next_group()) {
    for (const int end = column + layout.group; column < end; column += blocks * kColumns) {
      const Int8Block<kColumns>* head = x;
      Sums<kTokens, Ints> sums;
      NATIVE_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        NATIVE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) sums[t][v] = head[t].start + Ints{};
      }
      int left = blocks;
      do {
        multiply_levels<kCodes, kColumns, kTokens, kBounded>(sums, codes, x, prefetcher);
        codes += code_bytes<kCodes, kColumns>();
        x += kTokens;
      } while (--left != 0);
      NATIVE_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        NATIVE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          totals[t][v] = fma(to_floats(sums[t][v]), scales.scale(v) * head[t].scale, totals[t][v]);
        }
      }
      if (scales.has_offsets) {
        NATIVE_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          NATIVE_UNROLL
          for (int v = 0; v < kPanelVectors; ++v) {
            totals[t][v] = fma(scales.offset(v), splat(head[t].sum), totals[t][v]);
          }
        }
      }
    }
  }
  output.write<kTokens>(totals);
}

using IntegerTile = decltype(&integer_tile<Codes::uint8, kChunk, 1>);

template <Codes kCodes, int kColumns, bool kBounded = false>
IntegerTile integer_tile_for(int count) {
  IntegerTile found = nullptr;
  with_constant<kIntTile>(
      count, [&](auto tokens) { found = integer_tile<kCodes, kColumns, tokens, kBounded>; });
  return found;
}

IntegerTile integer_tile_for(Codes codes, InputType type, int count) {
  using enum Codes;
  if (type == InputType::int8_bounded)
    return integer_tile_for<uint8, kChunk, kAccumulatesInInt16>(count);
  switch (codes) {
    case uint4: return integer_tile_for<uint4, kChunk>(count);
    case uint5: return integer_tile_for<uint5, kChunk>(count);
    case uint6: return integer_tile_for<uint6, kHalfChunk>(count);
    case e2m1:
      return type == InputType::int8 ? integer_tile_for<e2m1, kChunk>(count)
                                     : integer_tile_for<e2m1, kHalfChunk>(count);
    default: return integer_tile_for<uint8, kChunk>(count);
  }
}

// Keeps the memory bus busy: each pass over a panel prefetches its share of what comes next.
class PanelPrefetcher {
 public:
  // The passes read `bytes` in all. A single one stays a little ahead of itself. Several share the
  // next panel.
  PanelPrefetcher(const std::byte* panel, std::size_t panel_bytes, std::size_t bytes)
      : next_(panel, bytes == panel_bytes ? kPrefetchDistance : panel_bytes,
              static_cast<int>(((64 * panel_bytes) + bytes - 1) / bytes)) {}

  Prefetcher for_pass(std::size_t bytes) {
    const Prefetcher own = next_;
    next_.address += bytes / 64 * next_.stride;
    return own;
  }

 private:
  Prefetcher next_;
};

void multiply_panel(const Matrix& matrix, int panel, const PackedInput& input, const float* bias,
                    Rows out, float* scratch) {
  const Layout& layout = matrix.layout;
  const std::size_t header_bytes = layout.header_bytes();
  const std::size_t body_bytes = layout.body_bytes();
  const std::size_t panel_bytes = header_bytes + body_bytes;
  const std::byte* stored = matrix.data + (panel * panel_bytes);

  const bool dequantizes = layout.quantized() && !input.is_integer();
  const std::size_t tile_bytes =
      dequantizes ? sizeof(float) * input.chunks * kChunk * kPanelRows : body_bytes;
  const int tiles = ceil_div(input.tokens, input.tile_tokens);
  PanelPrefetcher fetch(stored, panel_bytes,
                        (dequantizes ? panel_bytes : header_bytes) + (tiles * tile_bytes));

  const std::byte* weights = stored + header_bytes;
  PanelScales scales{};
  if (layout.quantized()) {
    scales = read_scales(layout, stored, fetch.for_pass(header_bytes), scratch);
  }
  if (dequantizes) {
    float* floats = scratch + (2 * layout.groups() * kPanelRows);
    with_codes(layout.codes, [&](auto codes) {
      dequantize_panel<codes>(layout, weights, scales, fetch.for_pass(body_bytes), floats);
    });
    weights = reinterpret_cast<const std::byte*>(floats);
  }

  const int row = panel * kPanelRows;
  for (int first = 0; first < input.tokens; first += input.tile_tokens) {
    const int count = input.tokens_in_tile(first);
    const std::byte* x = input.tile(first);
    const TileOutput output{.out = {.data = out[first] + row, .stride = out.stride},
                            .bias = bias != nullptr ? bias + row : nullptr,
                            .rows = layout.rows - row};
    output.prefetch(count);
    const Prefetcher prefetcher = fetch.for_pass(tile_bytes);
    if (input.is_integer()) {
      const IntegerTile tile = integer_tile_for(layout.codes, input.type, count);
      tile(layout, weights, scales, x, prefetcher, output);
    } else {
      const FloatType type = dequantizes ? FloatType::float32 : layout.type;
      with_float_product(type, input.type, [&]<class Product>(Product) {
        with_constant<kFloatTile>(count, [&](auto tokens) {
          float_tile<Product, tokens>(weights, x, input.chunks, prefetcher, output);
        });
      });
    }
  }
}

}  // namespace
}  // namespace native
