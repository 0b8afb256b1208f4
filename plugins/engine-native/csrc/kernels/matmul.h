// Matrix products: any number of tokens times one panel.
#pragma once

#include "kernels/tiles.h"

namespace native {
namespace {

// How far ahead a single tile, which is bound by memory, asks for its weights.
constexpr std::size_t kPrefetchDistance = 4096;

// Where a tile's results go: the first `rows` of the panel, for each of its tokens.
struct TileOutput {
  Rows out;
  const float* bias;
  int rows;

  // Asked for as a tile begins, so that its stores do not hold up the next tile.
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
      const Span at{.first = v * kLanes, .count = rows - (v * kLanes)};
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

// One vector of a group's scales, and of what its weights have beyond `scale * (level - middle)`.
struct GroupScales {
  Floats scale;
  Floats offset;

  NATIVE_INLINE static GroupScales read(const Layout& layout, const std::byte* group, int vector) {
    const std::byte* at = group + (vector * kLanes * size_of(layout.type));
    GroupScales found{.scale = load_floats(at, layout.type), .offset = {}};
    if (layout.zero_points) {
      const Floats zero = load_floats(at + layout.scale_bytes(), layout.type);
      found.offset = found.scale * (static_cast<float>(layout.middle_level()) - zero);
    }
    return found;
  }
};

template <int kBits, int kTokens>
__attribute__((noinline)) void integer_tile(const Layout& layout, const std::byte* panel,
                                            const Int8Chunk* x, Prefetcher prefetcher,
                                            const TileOutput& output) {
  const int chunks = chunks_per_scale(layout);
  const std::size_t header_bytes = layout.header_bytes();
  Sums<kTokens> totals = {};
  for (int column = 0; column < layout.columns;) {
    GroupScales scales[kPanelVectors];
    NATIVE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      scales[v] = GroupScales::read(layout, panel, v);
    }
    panel += header_bytes;
    for (std::size_t read = 0; read < header_bytes; read += 64) prefetcher.advance<64>();

    for (const int end = column + layout.group; column < end; column += chunks * kChunk) {
      const Int8Chunk* head = x;
      Sums<kTokens, Ints> sums;
      NATIVE_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        NATIVE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) sums[t][v] = head[t].start + Ints{};
      }
      int left = chunks;
      do {
        multiply_levels<kBits, kTokens>(sums, panel, x, prefetcher);
        panel += kChunk * kPanelRows * kBits / 8;
        x += kTokens;
      } while (--left != 0);
      NATIVE_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        NATIVE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          totals[t][v] = fma(to_floats(sums[t][v]), scales[v].scale * head[t].scale, totals[t][v]);
        }
      }
      if (layout.zero_points) {
        NATIVE_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          NATIVE_UNROLL
          for (int v = 0; v < kPanelVectors; ++v) {
            totals[t][v] = fma(scales[v].offset, splat(head[t].sum), totals[t][v]);
          }
        }
      }
    }
  }
  output.write<kTokens>(totals);
}

// A panel of integers as one of float32, for activations that are not to be rounded.
template <int kBits>
void dequantize_panel(const Layout& layout, const std::byte* panel, float* out) {
  constexpr int kTogether = 32 / kBits;
  for (int group = 0; group < layout.groups(); ++group) {
    for (int v = 0; v < kPanelVectors; ++v) {
      const auto [scale, offset] = GroupScales::read(layout, panel, v);
      const std::byte* levels = panel + layout.header_bytes() + (v * kVectorBytes);
      for (int column = 0; column < layout.group; column += kTogether, levels += kStepBytes) {
        NATIVE_UNROLL
        for (int i = 0; i < kTogether; ++i) {
          const int shift = (8 * (i % 4)) + (4 * (i / 4));
          const Ints level = (load<Ints>(levels) >> shift) & ((1 << kBits) - 1);
          store(out + ((column + i) * kPanelRows) + (v * kLanes),
                fma(to_floats(level - layout.middle_level()), scale, offset));
        }
      }
    }
    panel += layout.group_bytes();
    out += layout.group * kPanelRows;
  }
}

void multiply_panel(const Matrix& matrix, int panel, const PackedInput& input, const float* bias,
                    Rows out, float* scratch) {
  const Layout& layout = matrix.layout;
  const std::size_t panel_bytes = layout.panel_bytes();
  const std::byte* stored = matrix.data + (panel * panel_bytes);
  const std::byte* weights = stored;
  FloatType type = layout.type;
  if (layout.integer_bits != 0 && input.type != InputType::int8) {
    (layout.integer_bits == 8 ? dequantize_panel<8> : dequantize_panel<4>)(layout, stored, scratch);
    weights = reinterpret_cast<const std::byte*>(scratch);
    type = FloatType::float32;
  }

  const int row = panel * kPanelRows;
  const int tiles = ceil_div(input.tokens, input.tile_tokens);
  const int bytes_per_line = ceil_div(64, tiles);
  for (int tile = 0; tile < tiles; ++tile) {
    const int first = tile * input.tile_tokens;
    const int count = input.tokens_in_tile(first);
    const std::byte* x = input.tile(first);
    const TileOutput output{.out = {.data = out[first] + row, .stride = out.stride},
                            .bias = bias != nullptr ? bias + row : nullptr,
                            .rows = layout.rows - row};
    output.prefetch(count);
    // Several tiles each fetch a part of the next panel, so that memory is busy all along.
    const std::size_t ahead = panel_bytes + (panel_bytes / 64 * bytes_per_line * tile);
    const Prefetcher prefetcher(stored, tiles == 1 ? kPrefetchDistance : ahead, bytes_per_line);
    if (input.type == InputType::int8) {
      with_constant<kIntTile>(count, [&](auto tokens) {
        (layout.integer_bits == 8 ? integer_tile<8, tokens>
                                  : integer_tile<4, tokens>)(layout, weights,
                                                             reinterpret_cast<const Int8Chunk*>(x),
                                                             prefetcher, output);
      });
    } else {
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
