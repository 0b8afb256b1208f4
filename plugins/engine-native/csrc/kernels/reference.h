// What each kernel computes, in plain loops and double precision. The tests compare against it.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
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

// A bound on the 16-bit sum that the product of `x[i]` goes into: see kPairDistance.
inline float summed_magnitude(Values x, std::size_t i) {
  const auto sum = [&](float sign) {
    const auto at = [&](std::size_t j) { return j < x.size() ? std::max(0.0F, sign * x[j]) : 0; };
    return (at(i) + at(i ^ kPairDistance)) + (at(i ^ 1) + at(i ^ 1 ^ kPairDistance));
  };
  return std::max(sum(1), sum(-1));
}

// pack_input: the values that a product really multiplies by. `group` of them share a scale.
inline Row rounded_input(Values x, InputType type, std::size_t group) {
  const bool bounds_sums = type == InputType::int8_bounded;
  const float top = bounds_sums ? kMaxSummedLevels : 127;
  return generate(x.size(), [&](std::size_t i) {
    if (type == InputType::float32) return x[i];
    if (type == InputType::bfloat16) return from_bfloat16(to_bfloat16(x[i]));
    float largest = 1e-30F;
    for (std::size_t j = i / group * group; j < std::min(x.size(), (i / group + 1) * group); ++j) {
      largest = std::max(largest, bounds_sums ? summed_magnitude(x, j) : std::fabs(x[j]));
    }
    return std::nearbyint(x[i] * (top / largest)) * (largest / top);
  });
}

// A code's value, before any scale or shift.
inline double code_value(Codes codes, int code) {
  if (codes != Codes::e2m1 && codes != Codes::e4m3) return code;
  const auto [bits, fraction_bits, bias] =
      codes == Codes::e2m1 ? std::array{4, 1, 1} : std::array{8, 3, 7};
  const int exponent = (code % (1 << (bits - 1))) >> fraction_bits;
  const double fraction = std::ldexp(code % (1 << fraction_bits), -fraction_bits);
  const double size =
      exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
  return code >> (bits - 1) != 0 ? -size : size;
}

// read_scales, load_levels and dequantize_panel: the weights of one row, in the order of its codes.
inline Row dequantized(const Layout& layout, const QuantizedRows& row) {
  const bool is_float = layout.codes == Codes::e2m1 || layout.codes == Codes::e4m3;
  return generate(layout.columns, [&](std::size_t column) {
    const std::size_t group = column / layout.group;
    const auto factor = [&](const float* factors) {
      return layout.super_group != 0 ? factors[column / layout.super_group] : 1.0;
    };
    const double scale = row.scales[group] * factor(row.super_scales);
    const double value = code_value(layout.codes, row.codes[column]);
    switch (layout.shift) {
      case Shift::zero_points: return scale * (value - row.shifts[group]);
      case Shift::offsets: return (scale * value) + (row.shifts[group] * factor(row.super_offsets));
      case Shift::symmetric: break;
    }
    return scale * (value - (is_float ? 0 : 1 << (bits_of(layout.codes) - 1)));
  });
}

// multiply_panel, over all panels.
inline Row linear(Values x, const std::vector<Row>& matrix, Values bias = {}) {
  return generate(matrix.size(), [&](std::size_t row) {
    return dot(x, matrix[row]) + (bias.empty() ? 0 : bias[row]);
  });
}

// add_lora_product, twice: what an adapter adds to one part.
inline Row lora(Values x, const std::vector<Row>& a, const std::vector<Row>& b) {
  return linear(linear(x, a), b);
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

inline double unary(Unary kind, double x) {
  switch (kind) {
    case Unary::sigmoid: return 1 / (1 + std::exp(-x));
    case Unary::softplus: return x > 40 ? x : std::log(1 + std::exp(x));
    case Unary::exp: return std::exp(x);
    case Unary::log: return std::log(x);
    case Unary::rsqrt: break;
  }
  return 1 / std::sqrt(x);
}

inline double binary(Binary kind, double a, double b) {
  switch (kind) {
    case Binary::add: return a + b;
    case Binary::multiply: return a * b;
    case Binary::divide: return a / b;
    case Binary::minimum: return std::min(a, b);
    case Binary::maximum: break;
  }
  return std::max(a, b);
}

inline double sum(Values x) { return std::accumulate(x.begin(), x.end(), 0.0); }

inline Row softmax(Values x) {
  const double largest = std::ranges::max(x);
  const Row powers = generate(x.size(), [&](std::size_t i) { return std::exp(x[i] - largest); });
  const double total = sum(powers);
  return generate(x.size(), [&](std::size_t i) { return powers[i] / total; });
}

inline Row top_k_mask(Values x, int k) {
  return generate(x.size(), [&](std::size_t i) {
    int ahead = 0;
    for (std::size_t j = 0; j < x.size(); ++j)
      ahead += x[j] > x[i] || (x[j] == x[i] && j < i) ? 1 : 0;
    return ahead < k ? 1 : 0;
  });
}

// multiply_add, over all taps: the result at `position` of a whole sequence.
inline Row causal_conv(const std::vector<Row>& x, const std::vector<Row>& taps, Values bias,
                       int position) {
  const int count = static_cast<int>(taps.size());
  return generate(taps[0].size(), [&](std::size_t channel) {
    double total = bias.empty() ? 0 : bias[channel];
    for (int back = 0; back < std::min(count, position + 1); ++back) {
      total += double{taps[count - 1 - back][channel]} * x[position - back][channel];
    }
    return total;
  });
}

// recur, over all strips: one token of one head. `state` has a row for each value channel.
inline Row recur(Recurrence kind, std::vector<Row>& state, Values q, Values k, Values v,
                 double log_decay, double rate) {
  return generate(v.size(), [&](std::size_t channel) {
    Row& own = state[channel];
    own = generate(k.size(), [&](std::size_t i) { return own[i] * std::exp(log_decay); });
    const double kv_memory = kind == Recurrence::gated_delta_rule ? dot(k, own) : 0;
    own = generate(
        k.size(), [&](std::size_t i) { return own[i] + (k[i] * rate * (v[channel] - kv_memory)); });
    return dot(q, own);
  });
}

// attend_segment and merge_partial, over all segments: one head of the query at `position`. The
// values of a latent layer are its keys. `end` is for a bidirectional layer.
inline Row attention(const AttentionLayer& layer, Values query, const std::vector<Row>& keys,
                     const std::vector<Row>& values, int position,
                     double sink = -std::numeric_limits<double>::infinity(), int end = 0) {
  const int first = layer.window != 0 ? std::max(0, position + 1 - layer.window) : 0;
  std::vector<double> weights;
  for (int seen = first; seen < std::max(end, position + 1); ++seen) {
    const double score = layer.scale * dot(query, keys[seen]);
    weights.push_back(layer.softcap != 0 ? softcap(score, layer.softcap) : score);
  }
  const double largest = std::ranges::max(weights);
  for (double& weight : weights) weight = std::exp(weight - largest);
  const double total = std::accumulate(weights.begin(), weights.end(), std::exp(sink - largest));
  return generate(layer.value_size(), [&](std::size_t channel) {
    double sum = 0;
    for (std::size_t i = 0; i < weights.size(); ++i) sum += weights[i] * values[first + i][channel];
    return sum / total;
  });
}

}  // namespace native::reference
