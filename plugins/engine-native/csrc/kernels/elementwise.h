// Norms, rope and activations, each on one row.
#pragma once

#include <cmath>

#include "kernels/vectors.h"

namespace native {
namespace {

void rms_norm(const float* x, const float* weight, float eps, int size, float* out) {
  Floats squares{};
  for_each_vector(size, [&](VectorSlice at) { squares = fma(at.read(x), at.read(x), squares); });
  const float factor = 1 / std::sqrt((reduce_sum(squares)[0] / static_cast<float>(size)) + eps);
  for_each_vector(size,
                  [&](VectorSlice at) { at.write(out, at.read(x) * factor * at.read(weight)); });
}

// Four accumulators hide the latency of an addition.
template <class Add>
NATIVE_INLINE float mean_of(int size, Add add) {
  Floats sums[4] = {};
  int first = 0;
  for (; first + (4 * kLanes) <= size; first += 4 * kLanes) {
    NATIVE_UNROLL
    for (int v = 0; v < 4; ++v)
      add(sums[v], VectorSlice{.first = first + (v * kLanes), .count = kLanes});
  }
  for (; first < size; first += kLanes)
    add(sums[0], VectorSlice{.first = first, .count = size - first});
  return reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]))[0] / static_cast<float>(size);
}

void layer_norm(const float* x, const float* weight, const float* bias, float eps, int size,
                float* out) {
  const float mean = mean_of(size, [&](Floats& sum, VectorSlice at) { sum += at.read(x); });
  const float variance = mean_of(size, [&](Floats& sum, VectorSlice at) {
    const Floats centered = lane_numbers() < at.count ? at.read(x) - mean : Floats{};
    sum = fma(centered, centered, sum);
  });
  const float factor = 1 / std::sqrt(variance + eps);
  for_each_vector(size, [&](VectorSlice at) {
    at.write(out, fma((at.read(x) - mean) * factor, at.read(weight), at.read(bias)));
  });
}

void rope(const float* x, const float* cos, const float* sin, int size, float* out) {
  const int half = size / 2;
  for_each_vector(half, [&](VectorSlice at) {
    const Floats first = at.read(x);
    const Floats second = at.read(x + half);
    at.write(out, fma(first, at.read(cos), -second * at.read(sin)));
    at.write(out + half, fma(second, at.read(cos), first * at.read(sin)));
  });
}

// The terms go from the highest power down.
template <class... Terms>
NATIVE_INLINE Floats polynomial(Floats x, float highest, Terms... terms) {
  Floats sum = splat(highest);
  ((sum = fma(sum, x, splat(terms))), ...);
  return sum;
}

// `x * cdf(x)` is `relu(x) - |x| * cdf(-|x|)`, and the logarithm of that tail is nearly a parabola.
// Both polynomials are minimax fits. The result is within 2e-7, apart from its own rounding.
void gelu(const float* x, const float* up, int size, float* out) {
  // In two passes, since the CPU overlaps more vectors when their chains are short.
  constexpr int kPass = 256;
  float logarithms[kPass];
  const auto distance = [](Floats v) { return min(abs(v), splat(6)); };
  for (int first = 0; first < size; first += kPass) {
    const int count = std::min(kPass, size - first);
    for_each_vector(count, [&](VectorSlice at) {
      store(logarithms + at.first,
            polynomial(distance(at.read(x + first)), 2.9040646e-05F, -0.000732306624F,
                       0.00795372948F, -0.0532050207F, -0.458934903F, -1.15114498F, -0.999999106F));
    });
    for_each_vector(count, [&](VectorSlice at) {
      const auto logarithm = load<Floats>(logarithms + at.first);
      const Floats shifted = logarithm + kRoundingOffset;
      const Floats power =
          polynomial(logarithm - (shifted - kRoundingOffset), 0.00132764946F, 0.00967554934F,
                     0.0555071346F, 0.240221202F, 0.693146944F, 1.00000012F);
      const auto tail = std::bit_cast<Floats>(std::bit_cast<Words>(power) +
                                              (std::bit_cast<Words>(shifted) << 23));
      const Floats v = at.read(x + first);
      const Floats value = fma(-distance(v), tail, max(Floats{}, v));
      at.write(out + first, up != nullptr ? value * at.read(up + first) : value);
    });
  }
}

void activate(Activation kind, const float* x, const float* up, int size, float* out) {
  const auto apply = [&](auto function) {
    for_each_vector(size, [&](VectorSlice at) {
      const Floats value = function(at.read(x));
      at.write(out, up != nullptr ? value * at.read(up) : value);
    });
  };
  switch (kind) {
    case Activation::silu: return apply([](Floats v) { return v * sigmoid(v); });
    case Activation::gelu: return gelu(x, up, size, out);
    case Activation::gelu_tanh:
      // (1 + tanh(u)) / 2 is sigmoid(2u).
      return apply([](Floats v) {
        return v * sigmoid(1.59576912F * v * fma(v * v, splat(0.044715F), splat(1)));
      });
    case Activation::relu: return apply([](Floats v) { return max(Floats{}, v); });
  }
}

void add_scaled(const float* a, const float* b, float factor, int size, float* out) {
  for_each_vector(
      size, [&](VectorSlice at) { at.write(out, fma(at.read(b), splat(factor), at.read(a))); });
}

void multiply_add(const float* a, const float* b, const float* c, int size, float* out) {
  for_each_vector(size, [&](VectorSlice at) {
    at.write(out, fma(at.read(a), at.read(b), c != nullptr ? at.read(c) : Floats{}));
  });
}

void scale(const float* x, float factor, int size, float* out) {
  for_each_vector(size, [&](VectorSlice at) { at.write(out, at.read(x) * factor); });
}

void softcap(const float* x, float cap, int size, float* out) {
  for_each_vector(size, [&](VectorSlice at) { at.write(out, cap * tanh(at.read(x) * (1 / cap))); });
}

}  // namespace
}  // namespace native
