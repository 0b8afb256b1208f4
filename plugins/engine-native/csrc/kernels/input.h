// Converts a token's activations to what the matrix kernels read.
#pragma once

#include "kernels/vectors.h"

namespace native {
namespace {

// The chunks of activations that share a scale. They must not span two groups of weights.
constexpr int chunks_per_scale(const Layout& layout) {
  return layout.group % (2 * kChunk) == 0 ? 2 : 1;
}

// `size` counts the values from `values` to the row's end. `stride` is from chunk to chunk.
template <int kChunks>
NATIVE_INLINE void quantize_group(const float* values, int size, int uncancelled_level,
                                  Int8Chunk* chunks, int stride) {
  constexpr int kVectors = kChunks * kChunkVectors;
  Floats x[kVectors];
  Ints largest{};  // Compared as integers, so that NaN wins and spoils the result as it should.
  NATIVE_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    x[v] = Span{.first = v * kLanes, .count = size - (v * kLanes)}.read(values);
    largest = max(largest, std::bit_cast<Ints>(abs(x[v])));
  }
  const Floats magnitude = max(splat(1e-30F), std::bit_cast<Floats>(reduce_max(largest)));
  const Floats inverse = 127 / magnitude;
  Words sums{};
  NATIVE_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Ints levels = nearest(x[v] * inverse);
    sums += std::bit_cast<Words>(levels);
    narrow_to_int8(levels,
                   chunks[v / kChunkVectors * stride].levels + (v % kChunkVectors * kLanes));
  }
  const auto sum = static_cast<std::int16_t>(reduce_sum(sums)[0]);
  chunks->scale = magnitude[0] * (1.0F / 127);
  chunks->start = -uncancelled_level * sum;
  chunks->sum = chunks->scale * static_cast<float>(sum);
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
  const int first = token - (token % input.tile_tokens);
  const int stride = input.tokens_in_tile(first);
  const int columns = layout.columns;
  const int end = input.chunks * kChunk;
  std::byte* to = input.tile(first) + ((token - first) * chunk_bytes(type));

  if (type != InputType::int8) {
    for (int column = 0; column < end; column += kChunk, to += stride * chunk_bytes(type)) {
      NATIVE_UNROLL
      for (int v = 0; v < kChunkVectors; ++v) {
        const int at = column + (v * kLanes);
        store_input(type, Span{.first = at, .count = columns - at}.read(values), to, v);
      }
    }
    return;
  }
  const int level = kCentersInt8 && layout.integer_bits == 8 ? 0 : layout.middle_level();
  auto* chunks = reinterpret_cast<Int8Chunk*>(to);
  with_constant<2>(chunks_per_scale(layout), [&](auto count) {
    for (int column = 0; column < end; column += count * kChunk, chunks += count * stride) {
      quantize_group<count>(values + column, columns - column, level, chunks, stride);
    }
  });
}

}  // namespace
}  // namespace native
