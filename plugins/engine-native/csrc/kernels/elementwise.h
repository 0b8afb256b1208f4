// Norms, rope and activations, each on one row.
#pragma once

#include <cmath>

#include "kernels/vectors.h"

namespace native {
namespace {

void rms_norm(const float* x, const float* weight, float eps, int size, float* out) {
  Floats squares{};
  for_each_vector(size, [&](Span at) { squares = fma(at.read(x), at.read(x), squares); });
  const float factor = 1 / std::sqrt((reduce_sum(squares)[0] / static_cast<float>(size)) + eps);
  for_each_vector(size, [&](Span at) { at.write(out, at.read(x) * factor * at.read(weight)); });
}

void layer_norm(const float* x, const float* weight, const float* bias, float eps, int size,
                float* out) {
  Floats sums{};
  for_each_vector(size, [&](Span at) { sums += at.read(x); });
  const Floats mean = reduce_sum(sums) / static_cast<float>(size);
  for_each_vector(size, [&](Span at) { at.write(out, at.read(x) - mean); });
  rms_norm(out, weight, eps, size, out);
  for_each_vector(size, [&](Span at) { at.write(out, at.read(out) + at.read(bias)); });
}

void rope(const float* x, const float* cos, const float* sin, int size, float* out) {
  const int half = size / 2;
  for_each_vector(half, [&](Span at) {
    const Floats first = at.read(x);
    const Floats second = at.read(x + half);
    at.write(out, fma(first, at.read(cos), -second * at.read(sin)));
    at.write(out + half, fma(second, at.read(cos), first * at.read(sin)));
  });
}

// The normal distribution's, by Abramowitz and Stegun's 7.1.26: within 1e-7.
NATIVE_INLINE Floats normal_cdf(Floats x) {
  const Floats z = abs(x) * 0.70710678F;
  const Floats t = 1 / fma(z, splat(0.3275911F), splat(1));
  Floats series = splat(1.061405429F);
  NATIVE_UNROLL
  for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
    series = fma(series, t, splat(term));
  }
  const Floats tail = 0.5F * series * t * exp(-z * z);
  return x < 0 ? tail : 1 - tail;
}

void activate(Activation kind, const float* x, const float* up, int size, float* out) {
  const auto apply = [&](auto function) {
    for_each_vector(size, [&](Span at) {
      const Floats value = function(at.read(x));
      at.write(out, up != nullptr ? value * at.read(up) : value);
    });
  };
  switch (kind) {
    case Activation::silu: return apply([](Floats v) { return v * sigmoid(v); });
    case Activation::gelu: return apply([](Floats v) { return v * normal_cdf(v); });
    case Activation::gelu_tanh:
      // (1 + tanh(u)) / 2 is sigmoid(2u).
      return apply([](Floats v) {
        return v * sigmoid(1.59576912F * v * fma(v * v, splat(0.044715F), splat(1)));
      });
    case Activation::relu: return apply([](Floats v) { return max(Floats{}, v); });
  }
}

void add_scaled(const float* a, const float* b, float factor, int size, float* out) {
  for_each_vector(size,
                  [&](Span at) { at.write(out, fma(at.read(b), splat(factor), at.read(a))); });
}

void multiply_add(const float* a, const float* b, const float* c, int size, float* out) {
  for_each_vector(size, [&](Span at) {
    at.write(out, fma(at.read(a), at.read(b), c != nullptr ? at.read(c) : Floats{}));
  });
}

void scale(const float* x, float factor, int size, float* out) {
  for_each_vector(size, [&](Span at) { at.write(out, at.read(x) * factor); });
}

void softcap(const float* x, float cap, int size, float* out) {
  for_each_vector(size, [&](Span at) { at.write(out, cap * tanh(at.read(x) * (1 / cap))); });
}

}  // namespace
}  // namespace native
