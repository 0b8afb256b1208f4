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
    return VectorSlice{.first = column, .count = columns - column}.read(values);
  }

  // `count` contiguous columns: in place, or else copied to `buffer`.
  NATIVE_INLINE const float* contiguous(int first, int count, float* buffer) const {
    if (order == nullptr && first + count <= columns) return values + first;
    for (int column = 0; column < count; column += kLanes)
      store(buffer + column, at(first + column));
    return buffer;
  }

  __attribute__((noinline)) static Floats gather(const float* from, const std::int32_t* indices,
                                                 int count) {
    Floats found{};
    NATIVE_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) found[lane] = lane < count ? from[indices[lane]] : 0;
    return found;
  }
};

// Magnitudes are compared as integers, so that NaN is the largest and propagates.
NATIVE_INLINE Ints magnitudes(Floats x) { return std::bit_cast<Ints>(abs(x)); }

// The larger of the positive and of the negative sum, for each four values that kPairDistance
// names.
NATIVE_INLINE Ints summed_magnitudes(Floats x, Floats further) {
  const auto with_neighbour = [](Floats sums) {
    return magnitudes(sums + swap_lanes<1>(sums, std::make_integer_sequence<int, kLanes>{}));
  };
  return max(with_neighbour(max(Floats{}, x) + max(Floats{}, further)),
             with_neighbour(min(Floats{}, x) + min(Floats{}, further)));
}

// Quantizes each group of kBlocks blocks. `stride` is from a block to the token's next.
template <int kColumns, int kBlocks, bool kBoundsSums = false>
void quantize_row(const InputRow row, int end, int uncancelled_level, Int8Block<kColumns>* blocks,
                  int stride) {
  constexpr int kHalfChunkVectors = kHalfChunk / kLanes;
  constexpr int kBlockVectors = kColumns / kLanes;
  constexpr int kVectors = kBlocks * kBlockVectors;
  constexpr int kGroup = kBlocks * kColumns;
  constexpr float kTop = kBoundsSums ? kMaxSummedLevels : 127;
  static_assert(!kBoundsSums || kLanes == kPairDistance);
  // The scales of several groups come first, so that no group waits for its division.
  constexpr int kGroupsPerPass = 8;
  for (int first = 0; first < end; first += kGroupsPerPass * kGroup) {
    const int groups = std::min(kGroupsPerPass, ceil_div(end - first, kGroup));
    float buffer[kGroupsPerPass * kGroup];
    const float* values = row.contiguous(first, groups * kGroup, buffer);
    const auto at = [&](int group, int v) {
      return load<Floats>(values + (group * kGroup) + (v * kLanes));
    };
    float inverses[kGroupsPerPass];
    for (int group = 0; group < groups; ++group) {
      Ints largest = magnitudes(splat(1e-30F));
      NATIVE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kBoundsSums) {
          if (v % 2 == 1) largest = max(largest, summed_magnitudes(at(group, v - 1), at(group, v)));
        } else {
          largest = max(largest, magnitudes(at(group, v)));
        }
      }
      const auto magnitude = std::bit_cast<float>(reduce_max(largest)[0]);
      inverses[group] = kTop / magnitude;
      blocks[group * kBlocks * stride].scale = magnitude * (1 / kTop);
    }
    for (int group = 0; group < groups; ++group, blocks += kBlocks * stride) {
      Words sums{};
      NATIVE_UNROLL
      for (int v = 0; v < kVectors; v += kHalfChunkVectors) {
        Ints levels[kHalfChunkVectors];
        NATIVE_UNROLL
        for (int i = 0; i < kHalfChunkVectors; ++i) {
          levels[i] = round_to_int(at(group, v + i) * inverses[group]);
          sums += std::bit_cast<Words>(levels[i]);
        }
        narrow_to_int8(levels,
                       blocks[v / kBlockVectors * stride].levels + (v % kBlockVectors * kLanes));
      }
      const auto sum = static_cast<std::int16_t>(reduce_sum(sums)[0]);
      blocks->start = -uncancelled_level * sum;
      blocks->sum = blocks->scale * static_cast<float>(sum);
    }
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
  const int index = token % input.tile_tokens;
  const int stride = input.tokens_in_tile(token - index);
  const int end = input.chunks * kChunk;
  const InputRow row{.values = values, .order = input.order, .columns = layout.columns};
  std::byte* tile = input.tile(token - index);

  if (!input.is_integer()) {
    std::byte* to = tile + (index * chunk_bytes(type));
    for (int column = 0; column < end; column += kChunk, to += stride * chunk_bytes(type)) {
      NATIVE_UNROLL
      for (int v = 0; v < kChunkVectors; ++v) {
        store_input(type, row.at(column + (v * kLanes)), to, v);
      }
    }
    return;
  }
  const bool bounded = type == InputType::int8_bounded;
  const bool centered = kCentersInt8 && !bounded && layout.codes == Codes::uint8;
  const int level = layout.zero_level() - (centered ? middle_level(Codes::uint8) : 0);
  if (type == InputType::int8_halves) {
    auto* blocks = reinterpret_cast<Int8Block<kHalfChunk>*>(tile) + index;
    return quantize_row<kHalfChunk, 1>(row, end, level, blocks, stride);
  }
  with_constant<2>(layout.input_group() / kChunk, [&](auto count) {
    auto* blocks = reinterpret_cast<Int8Block<kChunk>*>(tile) + index;
    if (bounded) {
      return quantize_row<kChunk, count, kAccumulatesInInt16>(row, end, level, blocks, stride);
    }
    quantize_row<kChunk, count>(row, end, level, blocks, stride);
  });
}

}  // namespace
}  // namespace native
