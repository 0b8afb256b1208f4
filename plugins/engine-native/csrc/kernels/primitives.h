// The arithmetic of `engine.contract.PrimitiveOps`, on one row at a time.
#pragma once

#include <cmath>
#include <limits>

#include "kernels/vectors.h"

namespace native {
namespace {

// Only sigmoid gets wide rows. The others get a few values a head, and need libm's whole range.
void unary(Unary kind, const float* x, int size, float* out) {
  const auto apply = [&](auto function) {
    for (int i = 0; i < size; ++i) out[i] = function(x[i]);
  };
  switch (kind) {
    case Unary::sigmoid:
      return for_each_vector(size, [&](VectorSlice at) { at.write(out, sigmoid(at.read(x))); });
    case Unary::softplus:
      return apply([](float v) { return max(0.0F, v) + std::log1p(std::exp(-std::fabs(v))); });
    case Unary::exp: return apply([](float v) { return std::exp(v); });
    case Unary::log: return apply([](float v) { return std::log(v); });
    case Unary::rsqrt: return apply([](float v) { return 1 / std::sqrt(v); });
  }
}

void binary(Binary kind, const float* a, const float* b, bool repeat_b, int size, float* out) {
  const Floats repeated = splat(*b);
  const auto apply = [&](auto function) {
    for_each_vector(size, [&](VectorSlice at) {
      at.write(out, function(at.read(a), repeat_b ? repeated : at.read(b)));
    });
  };
  switch (kind) {
    case Binary::add: return apply([](Floats x, Floats y) { return x + y; });
    case Binary::multiply: return apply([](Floats x, Floats y) { return x * y; });
    case Binary::divide: return apply([](Floats x, Floats y) { return x / y; });
    // NaN on either side is kept.
    case Binary::minimum: return apply([](Floats x, Floats y) { return x != x ? x : min(x, y); });
    case Binary::maximum: return apply([](Floats x, Floats y) { return x != x ? x : max(x, y); });
  }
}

float sum_row(const float* x, int size) {
  Floats sums{};
  for_each_vector(size, [&](VectorSlice at) { sums += at.read(x); });
  return reduce_sum(sums)[0];
}

void softmax_row(const float* x, int size, float* out) {
  const Floats lowest = splat(-std::numeric_limits<float>::infinity());
  Floats largest = lowest;
  for_each_vector(size, [&](VectorSlice at) {
    largest = max(lane_numbers() < at.count ? at.read(x) : lowest, largest);
  });
  largest = reduce_max(largest);
  for_each_vector(size, [&](VectorSlice at) { at.write(out, exp(at.read(x) - largest)); });
  const float total = sum_row(out, size);
  for_each_vector(size, [&](VectorSlice at) { at.write(out, at.read(out) / total); });
}

// Integers that sort as the floats do, with NaN last. No float maps to the lowest integer.
NATIVE_INLINE Ints sort_keys(Floats x) {
  constexpr std::int32_t kHighest = std::numeric_limits<std::int32_t>::max();
  const Ints magnitude = std::bit_cast<Ints>(abs(x));
  const Ints key = x < 0 ? -magnitude : magnitude;
  return x != x ? Ints{} + kHighest : key;
}

// Takes the largest value that is left, k times. Of equal values the first wins.
void top_k_mask(const float* x, int k, int size, float* out) {
  const Ints lowest = Ints{} + std::numeric_limits<std::int32_t>::min();
  std::fill_n(out, size, 0.0F);
  for (int taken = 0; taken < k; ++taken) {
    Ints best = lowest;
    Ints best_index{};
    for_each_vector(size, [&](VectorSlice at) {
      Ints key = at.read(out) == 0 ? sort_keys(at.read(x)) : lowest;
      key = lane_numbers() < at.count ? key : lowest;
      best_index = key > best ? lane_numbers() + at.first : best_index;
      best = max(key, best);
    });
    out[-reduce_max(best == reduce_max(best) ? -best_index : lowest)[0]] = 1;
  }
}

}  // namespace
}  // namespace native
