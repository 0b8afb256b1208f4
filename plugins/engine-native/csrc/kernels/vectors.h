// Operations on vectors that are the same for every instruction set.
#pragma once

#include <bit>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels.h"

// Loops over registers must be unrolled, or the arrays that they index would live in memory.
#define NATIVE_PRAGMA(text) _Pragma(#text)
#define NATIVE_UNROLL_BY(count) NATIVE_PRAGMA(GCC unroll count)
#define NATIVE_UNROLL NATIVE_UNROLL_BY(16)
#define NATIVE_INLINE inline __attribute__((always_inline))

namespace native {
namespace {

constexpr int kPanelRows = kPanelVectors * kLanes;
constexpr int kVectorBytes = 4 * kLanes;
constexpr int kChunkVectors = kChunk / kLanes;

// Subtracting zero changes no value, so the compiler leaves only the broadcast.
NATIVE_INLINE Floats splat(float value) { return value - Floats{}; }
NATIVE_INLINE Words splat_word(const void* from) { return load<std::uint32_t>(from) + Words{}; }

NATIVE_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

NATIVE_INLINE Floats abs(Floats x) {
  return std::bit_cast<Floats>(std::bit_cast<Words>(x) & 0x7fffffffU);
}

// These two return `b` if either is NaN.
template <class Vector>
NATIVE_INLINE Vector max(Vector a, Vector b) {
  return a > b ? a : b;
}

template <class Vector>
NATIVE_INLINE Vector min(Vector a, Vector b) {
  return a < b ? a : b;
}

template <int kDistance, class Vector, int... kLane>
NATIVE_INLINE Vector swap_lanes(Vector x, std::integer_sequence<int, kLane...> /*lanes*/) {
  return Vector{x[kLane ^ kDistance]...};
}

// All lanes combined, in every lane.
template <int kDistance = kLanes / 2, class Vector, class Combine>
NATIVE_INLINE Vector reduce(Vector x, Combine combine) {
  x = combine(x, swap_lanes<kDistance>(x, std::make_integer_sequence<int, kLanes>{}));
  if constexpr (kDistance > 1) x = reduce<kDistance / 2>(x, combine);
  return x;
}

template <class Vector>
NATIVE_INLINE Vector reduce_sum(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return a + b; });
}

template <class Vector>
NATIVE_INLINE Vector reduce_max(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return max(a, b); });
}

NATIVE_INLINE Ints lane_numbers() {
  Ints numbers{};
  NATIVE_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Adding this to a float below 2^22 leaves the nearest integer in the low bits.
constexpr float kRoundingOffset = 0x1.8p23F;

NATIVE_INLINE Ints round_to_int(Floats x) {
  return std::bit_cast<Ints>(std::bit_cast<Words>(x + kRoundingOffset) -
                             std::bit_cast<std::uint32_t>(kRoundingOffset));
}

// For x up to 88. It is exactly 0 far below, and NaN for NaN.
NATIVE_INLINE Floats exp(Floats x) {
  constexpr float kLowest = -87;
  const Floats shifted = fma(x, splat(1.44269504F), splat(kRoundingOffset));
  const Floats exponent = shifted - kRoundingOffset;
  // ln 2 in two parts, the first of which multiplies without rounding.
  const Floats rest = fma(exponent, splat(2.12194440e-4F), fma(exponent, splat(-0.693359375F), x));
  Floats series = splat(1.0F / 720);
  NATIVE_UNROLL
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = fma(series, rest, splat(term));
  }
  const auto power = std::bit_cast<Floats>((std::bit_cast<Words>(shifted) + 127) << 23);
  return x < kLowest ? Floats{} : series * power;
}

NATIVE_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-max(splat(-87), x))); }

NATIVE_INLINE Floats tanh(Floats x) { return fma(splat(2), sigmoid(x + x), splat(-1)); }

// Rounds to nearest even.
NATIVE_INLINE void narrow_to_bfloat16(Floats values, std::byte* to) {
  using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
  const auto bits = std::bit_cast<Words>(values);
  const Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  store(to, __builtin_convertvector(values != values ? Words{} + 0x7fc0 : rounded, Halves));
}

template <FloatType kType>
NATIVE_INLINE void narrow(Floats values, std::byte* to) {
  if constexpr (kType == FloatType::float32) store(to, values);
  if constexpr (kType == FloatType::float16) narrow_to_float16(values, to);
  if constexpr (kType == FloatType::bfloat16) narrow_to_bfloat16(values, to);
}

NATIVE_INLINE Floats load_floats(const std::byte* from, FloatType type) {
  using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
  if (type == FloatType::float16) return load_float16(from);
  if (type == FloatType::float32) return load<Floats>(from);
  return std::bit_cast<Floats>(__builtin_convertvector(load<Halves>(from), Words) << 16);
}

// One vector's position in a row. At the row's end it may be partly outside, where it reads
// zeros.
struct VectorSlice {
  int first;
  int count;

  NATIVE_INLINE Floats read(const float* row) const {
    if (count >= kLanes) return load<Floats>(row + first);
    Floats values{};
    if (count > 0) std::memcpy(&values, row + first, sizeof(float) * count);
    return values;
  }

  NATIVE_INLINE void write(float* row, Floats values) const {
    if (count >= kLanes) {
      store(row + first, values);
    } else if (count > 0) {
      store_part(row + first, values, count);
    }
  }

  NATIVE_INLINE void add(float* row, Floats values) const {
    if (count >= kLanes) {
      store(row + first, load<Floats>(row + first) + values);
    } else if (count > 0) {
      add_part(row + first, values, count);
    }
  }

  // Not inlined, so that whole vectors never pass through the stack.
  __attribute__((noinline)) static void store_part(float* to, Floats values, int lanes) {
    std::memcpy(to, &values, sizeof(float) * lanes);
  }

  __attribute__((noinline)) static void add_part(float* to, Floats values, int lanes) {
    for (int lane = 0; lane < lanes; ++lane) to[lane] += values[lane];
  }
};

template <class Body>
NATIVE_INLINE void for_each_vector(int size, Body body) {
  int first = 0;
  for (; first + kLanes <= size; first += kLanes)
    body(VectorSlice{.first = first, .count = kLanes});
  if (first < size) body(VectorSlice{.first = first, .count = size - first});
}

// Calls `body` with a count from 1 to kMax as a compile-time constant.
template <int kMax, class Body>
NATIVE_INLINE void with_constant(int count, Body body) {
  if (count == kMax) {
    body(std::integral_constant<int, kMax>{});
  } else if constexpr (kMax > 1) {
    with_constant<kMax - 1>(count, body);
  }
}

}  // namespace
}  // namespace native
