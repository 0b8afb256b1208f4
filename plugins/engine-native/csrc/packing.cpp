#include "packing.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

namespace native {
namespace {

// Unlike std::nearbyint, this is vectorized on every CPU. It holds for magnitudes below 2^22.
float round_to_integer(float value) { return (value + 0x1.8p23F) - 0x1.8p23F; }

float clamped(float value, float low, float high) {
  const float at_least = value > low ? value : low;  // NaN becomes `low`.
  return at_least < high ? at_least : high;
}

// The value of the largest magnitude, with its sign. NaN propagates.
float signed_absmax(std::span<const float> values) {
  std::int32_t largest = 0;
  for (const float value : values) {
    largest = std::max(largest, std::bit_cast<std::int32_t>(std::fabs(value)));
  }
  const auto magnitude = std::bit_cast<float>(largest);
  return std::ranges::find(values, magnitude) != values.end() ? magnitude : -magnitude;
}

// With 16 levels, the scale that just covers the range is seldom the best. This tries some that
// put the extreme value near the lowest level, each refitted by least squares.
float int4_scale(std::span<const float> values) {
  const float top = signed_absmax(values);
  if (top == 0 || !std::isfinite(top)) return top;
  float best_scale = top / -8;
  float best_fit = 0;
  for (const float max_level : {7.0F, 7.4F, 7.7F, 8.0F, 8.3F, 8.6F, 9.0F}) {
    const float inverse = -max_level / top;
    float product = 0;
    float square = 0;
#pragma omp simd reduction(+ : product, square)
    for (std::size_t i = 0; i < values.size(); ++i) {  // NOLINT(modernize-loop-convert)
      const float level = round_to_integer(clamped(values[i] * inverse, -8, 7));
      // Errors in large weights cost a model more than errors in small ones.
      const float importance = values[i] * values[i];
      product += importance * level * values[i];
      square += importance * level * level;
    }
    if (product * product > best_fit * square) {
      best_scale = product / square;
      best_fit = best_scale * product;
    }
  }
  return best_scale;
}

float as_stored(float value, ScaleType type) {
  std::array<std::byte, 4> bytes{};
  store_scale(bytes.data(), type, value);
  return load_scale(bytes.data(), type);
}

// Fills in the levels, and returns their scale.
float quantize_group(const Layout& layout, std::span<const float> values, std::uint8_t* levels) {
  const float exact =
      layout.codes == Codes::uint4 ? int4_scale(values) : signed_absmax(values) / 127;
  const float scale = as_stored(exact, layout.scale_type);
  const float inverse = scale == 0 ? 0 : 1 / scale;
  const auto middle = static_cast<float>(layout.zero_level());
  for (const float value : values) {
    const float level = round_to_integer(clamped(value * inverse, -middle, middle - 1)) + middle;
    *levels++ = static_cast<std::uint8_t>(level);
  }
  return scale;
}

template <FloatType kType>
void widen(const std::byte* source, std::span<float> values) {
  for (float& value : values) {
    value = load_float(source, kType);
    source += size_of(kType);
  }
}

void widen(const std::byte* source, FloatType type, std::span<float> values) {
  using enum FloatType;
  switch (type) {
    case float32: return widen<float32>(source, values);
    case float16: return widen<float16>(source, values);
    case bfloat16: return widen<bfloat16>(source, values);
  }
}

}  // namespace

void pack_matrix(ThreadPool& pool, const std::byte* source, FloatType source_type,
                 const Layout& layout, std::byte* data) {
  const std::size_t row_bytes = static_cast<std::size_t>(layout.columns) * size_of(source_type);
  pool.run(layout.panels(), [&](int panel, int /*thread*/) {
    std::vector<float> values(layout.padded_columns());
    std::vector<std::uint8_t> levels(layout.padded_columns());
    std::vector<float> scales(layout.groups());
    const int end = std::min(layout.rows, (panel + 1) * layout.panel_rows);
    for (int row = panel * layout.panel_rows; row < end; ++row) {
      widen(source + (row * row_bytes), source_type, std::span(values).first(layout.columns));
      if (!layout.quantized()) {
        write_float_row(layout, data, row, values.data());
        continue;
      }
      for (int group = 0; group < layout.groups(); ++group) {
        const int first = group * layout.group;
        scales[group] =
            quantize_group(layout, std::span(values).subspan(first, layout.group), &levels[first]);
      }
      write_quantized_row(layout, data, row, {.codes = levels.data(), .scales = scales.data()});
    }
  });
}

void pack_quantized(ThreadPool& pool, const QuantizedRows& source, const Layout& layout,
                    std::byte* data) {
  pool.run(layout.panels(), [&](int panel, int /*thread*/) {
    const int end = std::min(layout.rows, (panel + 1) * layout.panel_rows);
    for (int row = panel * layout.panel_rows; row < end; ++row) {
      write_quantized_row(layout, data, row, source.from(layout, row));
    }
  });
}

}  // namespace native
