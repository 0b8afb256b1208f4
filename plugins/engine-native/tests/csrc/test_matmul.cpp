#include <cmath>
#include <limits>

#include "linear.h"
#include "packing.h"
#include "testing.h"

namespace native::testing {
namespace {

Row product(Backend& backend, const Matrix& matrix, const std::vector<Row>& x, const Row& bias) {
  PackedInput input = backend.input_for(matrix.layout);
  input.tokens = static_cast<int>(x.size());
  input.order = matrix.input_order();
  std::vector<std::byte> memory(input.tokens * input.token_bytes());
  input.data = memory.data();
  for (int token = 0; token < input.tokens; ++token) {
    backend.kernels.pack_input(x[token].data(), matrix.layout, input, token);
  }
  Row out(x.size() * matrix.layout.rows);
  const Product whole{.matrix = matrix,
                      .input = input,
                      .bias = bias.data(),
                      .out = {.data = out.data(), .stride = matrix.layout.rows}};
  multiply(backend, {&whole, 1});
  return out;
}

Row in_order(const Row& inputs, const std::int32_t* order) {
  if (order == nullptr) return inputs;
  return reference::generate(inputs.size(), [&](std::size_t i) { return inputs[order[i]]; });
}

// In every size of tile, with rounded activations and without.
void check_products(const Kernels& kernels, const Matrix& matrix, const std::vector<Row>& weights,
                    const std::string& what) {
  const Layout& layout = matrix.layout;
  const Row bias = random_row(layout.rows);
  std::vector<Row> x = random_rows(19, layout.columns);
  std::ranges::fill(x[1], -1.0F);  // The extreme level everywhere, where a sum could saturate.
  std::ranges::fill(x[2], 0.0F);
  for (const auto& [round, bound] : {std::pair{false, false}, {true, false}, {true, true}}) {
    Backend backend(kernels, 2, round);
    backend.bound_sums = bound;
    const InputType type = backend.input_for(layout).type;
    std::vector<Row> expected;
    for (const Row& token : x) {
      const Row ordered = in_order(token, matrix.input_order());
      const Row rounded = reference::rounded_input(ordered, type, layout.input_group());
      expected.push_back(reference::linear(rounded, weights, bias));
    }
    const Row all = product(backend, matrix, x, bias);
    expect_near(all, flattened(expected), 3e-5, what);
    for (int tokens = 1; tokens <= 9; ++tokens) {
      const Row few = product(backend, matrix, {x.end() - tokens, x.end()}, bias);
      expect(std::equal(few.rbegin(), few.rend(), all.rbegin()), what + " depends on the batch");
    }
    Row spoilt = x[0];
    spoilt.back() = std::numeric_limits<float>::quiet_NaN();
    expect(std::isnan(product(backend, matrix, {spoilt}, bias)[0]), what + " keeps NaN");
  }
}

// One that the type holds exactly.
float random_scale(ScaleType type) {
  if (type == ScaleType::e8m0) return std::ldexp(1.0F, -random_below(4));
  if (type == ScaleType::int8) return random_below(256) - 128;
  if (type == ScaleType::e4m3) return reference::code_value(Codes::e4m3, random_below(127));
  return static_cast<float>(random_below(127) - 63) / 64;
}

std::uint8_t random_code(Codes codes) {
  const int code = random_below(1 << bits_of(codes));
  return codes == Codes::e4m3 && code % 128 == 127 ? 0 : code;  // That would be NaN.
}

void check_stored(const Kernels& kernels, Layout layout, const std::string& what) {
  layout.rows = 37;
  layout.panel_rows = kernels.panel_rows;
  const int highest = layout.codes == Codes::e4m3 ? 254 : (1 << bits_of(layout.codes)) - 1;
  const std::size_t width = layout.groups() * layout.group;
  std::vector<std::uint8_t> codes(layout.rows * width);
  for (std::size_t i = 0; i < codes.size(); ++i) {
    codes[i] = i < 2 * width ? i / width * highest : random_code(layout.codes);
  }

  // Powers of two keep the weights below 1. A byte's scales leave that to their factors.
  const bool has_wide_scales = size_of(layout.scale_type) == 1 && layout.super_group != 0;
  const float unit = layout.codes == Codes::e4m3 ? 0x1p-11F : 0.25F / (highest + 1);
  const auto scale = [&](std::size_t) {
    return random_scale(layout.scale_type) * (has_wide_scales ? 1 : unit);
  };
  const auto factor = [&](std::size_t) {
    return random_scale(ScaleType::float16) * (has_wide_scales ? unit / 128 : 1);
  };
  const std::size_t groups = layout.rows * layout.groups();
  const Row scales = reference::generate(groups, scale);
  const Row shifts = reference::generate(groups, [&](std::size_t i) -> float {
    return layout.shift == Shift::offsets ? scale(i) : random_code(layout.codes);
  });
  const Row super_scales = reference::generate(layout.rows * layout.super_groups(), factor);
  const Row super_offsets = reference::generate(layout.rows * layout.super_groups(), factor);
  const QuantizedRows rows{.codes = codes.data(),
                           .scales = scales.data(),
                           .shifts = shifts.data(),
                           .super_scales = super_scales.data(),
                           .super_offsets = super_offsets.data()};

  std::vector<std::byte> data(layout.bytes());
  ThreadPool pool(2);
  pack_quantized(pool, rows, layout, data.data());
  for (int column = 0; layout.permuted && column < layout.columns; ++column) {
    const std::size_t place = data.size() - layout.order_bytes() + (4 * column);
    store<std::int32_t>(&data[place], ((7 * column) + 3) % layout.columns);
  }
  const Matrix matrix{.layout = layout, .data = data.data()};
  std::vector<Row> weights = unpacked(matrix);
  for (int row = 0; row < layout.rows; ++row) {
    weights[row] = in_order(weights[row], matrix.input_order());
    expect(weights[row] == reference::dequantized(layout, rows.from(layout, row)),
           what + " is rounded again");
  }
  check_products(kernels, matrix, weights, what);
}

}  // namespace

void test_float_matrices(const Kernels& kernels) {
  using enum FloatType;
  Backend backend(kernels, 2, false);
  for (const FloatType type : {float32, float16, bfloat16}) {
    for (const auto& [rows, columns] : {std::pair{1, 1}, {33, 31}, {64, 64}, {71, 131}}) {
      const Layout layout{
          .rows = rows, .columns = columns, .panel_rows = kernels.panel_rows, .type = type};
      const Row values = flattened(random_rows(rows, columns, 0.1F));
      const std::vector<std::byte> data = packed(backend, values, layout);
      const Matrix matrix{.layout = layout, .data = data.data()};
      const double tolerance = type == float32 ? 0 : 2e-3;
      expect_near(flattened(unpacked(matrix)), values, tolerance, "packed floats");
      check_products(kernels, matrix, unpacked(matrix), "a product of floats");
    }
  }

  // So many wide tokens that they are taken in several blocks.
  const Layout wide{.rows = 3, .columns = 1100, .panel_rows = kernels.panel_rows};
  const std::vector<Row> weights = random_rows(wide.rows, wide.columns, 0.03F);
  const std::vector<std::byte> data = packed(backend, flattened(weights), wide);
  const std::vector<Row> x = random_rows(203, wide.columns);
  std::vector<Row> expected(x.size());
  for (std::size_t i = 0; i < x.size(); ++i) expected[i] = reference::linear(x[i], weights);
  expect_near(product(backend, {.layout = wide, .data = data.data()}, x, Row(wide.rows)),
              flattened(expected), 3e-5, "a product in blocks");
}

void test_stored_integer_formats(const Kernels& kernels) {
  using enum ScaleType;
  for (const Codes codes : {Codes::uint4, Codes::uint5, Codes::uint6, Codes::uint8}) {
    for (const auto& [group, type] :
         {std::pair{32, float16}, {64, bfloat16}, {96, float16}, {128, float32}}) {
      for (const Shift shift : {Shift::symmetric, Shift::zero_points, Shift::offsets}) {
        check_stored(kernels,
                     {.columns = (2 * group) - 5,
                      .codes = codes,
                      .group = group,
                      .scale_type = type,
                      .shift = shift,
                      .permuted = group == 128},
                     std::to_string(bits_of(codes)) + " bits by " + std::to_string(group));
      }
    }
  }
}

void test_stored_two_level_formats(const Kernels& kernels) {
  for (const auto& [codes, group, shift] : {std::tuple{Codes::uint4, 32, Shift::offsets},
                                            {Codes::uint5, 32, Shift::offsets},
                                            {Codes::uint6, 16, Shift::symmetric},
                                            {Codes::uint6, 16, Shift::zero_points}}) {
    check_stored(kernels,
                 {.columns = 512,
                  .type = FloatType::float16,
                  .codes = codes,
                  .group = group,
                  .scale_type = ScaleType::int8,
                  .shift = shift,
                  .super_group = 256},
                 "a K-quant of " + std::to_string(bits_of(codes)) + " bits");
  }
}

void test_stored_float_formats(const Kernels& kernels) {
  using enum Codes;
  check_stored(kernels, {.columns = 96, .codes = e2m1, .scale_type = ScaleType::e8m0}, "MXFP4");
  check_stored(
      kernels,
      {.columns = 80, .codes = e2m1, .group = 16, .scale_type = ScaleType::e4m3, .super_group = 80},
      "NVFP4");
  check_stored(kernels, {.columns = 256, .codes = e4m3, .group = 128}, "FP8 in blocks");
  check_stored(kernels, {.columns = 48, .codes = e4m3, .group = 48, .permuted = true}, "FP8 rows");
}

void test_quantization(const Kernels& kernels) {
  Backend backend(kernels, 2, false);
  for (const auto& [bits, group, most_error] : {std::tuple{8, 320, 0.008}, {4, 32, 0.088}}) {
    const Layout layout{.rows = 50,
                        .columns = 300,
                        .panel_rows = kernels.panel_rows,
                        .codes = bits == 8 ? Codes::uint8 : Codes::uint4,
                        .group = group,
                        .scale_type = ScaleType::float16};
    std::vector<Row> rows = random_rows(layout.rows, layout.columns);
    std::ranges::fill(rows[0], 0.0F);
    const Row values = flattened(rows);
    const std::vector<std::byte> data = packed(backend, values, layout);
    const Row found = flattened(unpacked({.layout = layout, .data = data.data()}));
    const Row errors =
        reference::generate(values.size(), [&](std::size_t i) { return found[i] - values[i]; });
    const double error = std::sqrt(reference::dot(errors, errors) / reference::dot(values, values));
    expect(error < most_error, "int" + std::to_string(bits) + " errs by " + std::to_string(error));
  }
}

}  // namespace native::testing
