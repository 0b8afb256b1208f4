// Converts a token's activations to what the matrix kernels read.
#pragma once

#include "kernels/vectors.h"

namespace native {
namespace {

// A token's values, in the order of a matrix's columns. Past the last column they are zeros.
struct InputRow {
  const float* values;
  const std::int32_t* order;
  int columns;

  NATIVE_INLINE Floats at(int column) const {
    if (order != nullptr) [[unlikely]] {
      return gather(values, order + column, columns - column);
    }
    return Span{.first = column, .count = columns - column}.read(values);
  }

  __attribute__((noinline)) static Floats gather(const float* from, const std::int32_t* indices,
                                                 int count) {
    Floats found{};
    NATIVE_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) found[lane] = lane < count ? from[indices[lane]] : 0;
    return found;
  }
};

// Rounds each group of kRuns runs. `stride` is from a run to the token's next.
template <int kColumns, int kRuns>
void quantize_row(const InputRow row, int end, int uncancelled_level, Int8Run<kColumns>* runs,
                  int stride) {
  constexpr int kRunVectors = kColumns / kLanes;
  constexpr int kVectors = kRuns * kRunVectors;
  for (int column = 0; column < end; column += kRuns * kColumns, runs += kRuns * stride) {
    Floats x[kVectors];
    Ints largest{};  // Compared as integers, so that NaN wins and spoils the result as it should.
    NATIVE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      x[v] = row.at(column + (v * kLanes));
      largest = max(largest, std::bit_cast<Ints>(abs(x[v])));
    }
    const Floats magnitude = max(splat(1e-30F), std::bit_cast<Floats>(reduce_max(largest)));
    const Floats inverse = 127 / magnitude;
    Words sums{};
    NATIVE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Ints levels = nearest(x[v] * inverse);
      sums += std::bit_cast<Words>(levels);
      narrow_to_int8(levels, runs[v / kRunVectors * stride].levels + (v % kRunVectors * kLanes));
    }
    const auto sum = static_cast<std::int16_t>(reduce_sum(sums)[0]);
    runs->scale = magnitude[0] * (1.0F / 127);
    runs->start = -uncancelled_level * sum;
    runs->sum = runs->scale * static_cast<float>(sum);
  }
}

NATIVE_INLINE void store_input(InputType type, Floats values, std::byte* chunk, int vector) {
  if (type == InputType::float32) {
    store(chunk + (vector * kVectorBytes), values);
  } else {
    narrow_to_bfloat16(values, chunk + (vector * kVectorBytes / 2));
  }
}

void pack_input(const float* values, const Layout& layout, const PackedInput& input, int token) {
  const InputType type = input.type;
  const int place = token % input.tile_tokens;
  const int stride = input.tokens_in_tile(token - place);
  const int end = input.chunks * kChunk;
  const InputRow row{.values = values, .order = input.order, .columns = layout.columns};
  std::byte* tile = input.tile(token - place);

  if (!input.is_integer()) {
    std::byte* to = tile + (place * chunk_bytes(type));
    for (int column = 0; column < end; column += kChunk, to += stride * chunk_bytes(type)) {
      NATIVE_UNROLL
      for (int v = 0; v < kChunkVectors; ++v) {
        store_input(type, row.at(column + (v * kLanes)), to, v);
      }
    }
    return;
  }
  const bool centered = kCentersInt8 && layout.codes == Codes::uint8;
  const int level = layout.zero_level() - (centered ? middle_level(Codes::uint8) : 0);
  if (type == InputType::int8_halves) {
    auto* runs = reinterpret_cast<Int8Run<kHalfChunk>*>(tile) + place;
    return quantize_row<kHalfChunk, 1>(row, end, level, runs, stride);
  }
  with_constant<2>(layout.input_group() / kChunk, [&](auto count) {
    auto* runs = reinterpret_cast<Int8Run<kChunk>*>(tile) + place;
    quantize_row<kChunk, count>(row, end, level, runs, stride);
  });
}

}  // namespace
}  // namespace native
