// What each kernel computes, in plain loops and double precision. The tests hold the kernels to it.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <span>
#include <vector>

#include "kernels.h"

namespace native::reference {

using Row = std::vector<float>;
using Values = std::span<const float>;

inline double dot(Values a, Values b) {
  double sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i) sum += double{a[i]} * b[i];
  return sum;
}

template <class Function>
Row generate(std::size_t size, Function at) {
  Row row(size);
  for (std::size_t i = 0; i < size; ++i) row[i] = static_cast<float>(at(i));
  return row;
}

// pack_input: the values that a product really multiplies by. `group` of them share a scale.
inline Row rounded_input(Values x, InputType type, std::size_t group) {
  return generate(x.size(), [&](std::size_t i) {
    if (type == InputType::float32) return x[i];
    if (type == InputType::bfloat16) return from_bfloat16(to_bfloat16(x[i]));
    float largest = 1e-30F;
    for (std::size_t j = i / group * group; j < std::min(x.size(), (i / group + 1) * group); ++j) {
      largest = std::max(largest, std::fabs(x[j]));
    }
    return std::nearbyint(x[i] * (127 / largest)) * (largest / 127);
  });
}

// multiply_panel, over all panels.
inline Row linear(Values x, const std::vector<Row>& matrix, Values bias = {}) {
  return generate(matrix.size(), [&](std::size_t row) {
    return dot(x, matrix[row]) + (bias.empty() ? 0 : bias[row]);
  });
}

inline Row rms_norm(Values x, Values weight, double eps) {
  const double root = std::sqrt((dot(x, x) / static_cast<double>(x.size())) + eps);
  return generate(x.size(), [&](std::size_t i) { return x[i] / root * weight[i]; });
}

inline Row layer_norm(Values x, Values weight, Values bias, double eps) {
  const double mean = std::accumulate(x.begin(), x.end(), 0.0) / static_cast<double>(x.size());
  const Row normal =
      rms_norm(generate(x.size(), [&](std::size_t i) { return x[i] - mean; }), weight, eps);
  return generate(x.size(), [&](std::size_t i) { return normal[i] + bias[i]; });
}

inline Row rope(Values x, Values cos, Values sin) {
  const std::size_t half = x.size() / 2;
  return generate(x.size(), [&](std::size_t i) {
    const double partner = i < half ? -x[i + half] : x[i - half];
    return (double{x[i]} * cos[i % half]) + (partner * sin[i % half]);
  });
}

inline double activate(Activation kind, double x) {
  switch (kind) {
    case Activation::silu: return x / (1 + std::exp(-x));
    case Activation::gelu: return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
    case Activation::gelu_tanh:
      return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
    case Activation::relu: break;
  }
  return std::max(x, 0.0);
}

inline double softcap(double x, double cap) { return cap * std::tanh(x / cap); }

// attend_segment and merge_partial, over all segments: one head of the query at `position`.
inline Row attention(const AttentionLayer& layer, Values query, const std::vector<Row>& keys,
                     const std::vector<Row>& values, int position) {
  const int first = layer.window != 0 ? std::max(0, position + 1 - layer.window) : 0;
  std::vector<double> weights;
  for (int seen = first; seen <= position; ++seen) {
    const double score = layer.scale * dot(query, keys[seen]);
    weights.push_back(layer.softcap != 0 ? softcap(score, layer.softcap) : score);
  }
  const double largest = std::ranges::max(weights);
  for (double& weight : weights) weight = std::exp(weight - largest);
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  return generate(query.size(), [&](std::size_t channel) {
    double sum = 0;
    for (std::size_t i = 0; i < weights.size(); ++i) sum += weights[i] * values[first + i][channel];
    return sum / total;
  });
}

}  // namespace native::reference
