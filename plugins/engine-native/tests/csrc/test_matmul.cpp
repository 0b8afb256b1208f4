#include <cmath>
#include <limits>

#include "linear.h"
#include "testing.h"

namespace native::testing {
namespace {

using enum FloatType;

Row product(Backend& backend, const Matrix& matrix, const std::vector<Row>& x, const Row& bias) {
  PackedInput input = backend.input_for(matrix.layout);
  input.tokens = static_cast<int>(x.size());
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

// In every size of tile, with rounded activations and without.
void check_products(const Kernels& kernels, const Matrix& matrix, const std::vector<Row>& weights,
                    const std::string& what) {
  const Layout& layout = matrix.layout;
  const Row bias = random_row(layout.rows);
  std::vector<Row> x = random_rows(19, layout.columns);
  std::ranges::fill(x[1], -1.0F);  // The extreme level everywhere, where a sum could saturate.
  std::ranges::fill(x[2], 0.0F);
  for (const bool round : {false, true}) {
    Backend backend(kernels, 2, round);
    const InputType type = backend.input_for(layout).type;
    std::vector<Row> expected;
    for (const Row& token : x) {
      const Row rounded = reference::rounded_input(token, type, layout.group % 64 == 0 ? 64 : 32);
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

void check_stored(const Kernels& kernels, const Layout& layout) {
  const int levels_count = 1 << layout.integer_bits;
  const auto middle = static_cast<float>(layout.middle_level());
  std::vector<std::byte> data(layout.bytes());
  std::vector<Row> weights;
  for (int row = 0; row < layout.rows; ++row) {
    // Scales that every type holds exactly.
    const Row scales = reference::generate(layout.groups(), [&](std::size_t) {
      return static_cast<float>(random_below(127) - 63) / 512 / middle;
    });
    const Row zeros = reference::generate(layout.groups(), [&](std::size_t) {
      return layout.zero_points ? random_below(levels_count) : layout.middle_level();
    });
    std::vector<std::uint8_t> levels(layout.padded_columns());
    for (std::uint8_t& level : levels) {
      level = row < 2 ? row * (levels_count - 1) : random_below(levels_count);
    }
    write_integer_row(layout, data.data(), row, levels.data(), scales.data(), zeros.data());
    weights.push_back(reference::generate(layout.columns, [&](std::size_t column) {
      const std::size_t group = column / layout.group;
      return scales[group] * (static_cast<float>(levels[column]) - zeros[group]);
    }));
  }
  const Matrix matrix{.layout = layout, .data = data.data()};
  const std::string what =
      "int" + std::to_string(layout.integer_bits) + " in groups of " + std::to_string(layout.group);
  expect(unpacked(matrix) == weights, what + " is rounded again");
  check_products(kernels, matrix, weights, what);
}

}  // namespace

void test_float_matrices(const Kernels& kernels) {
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
  for (const int bits : {8, 4}) {
    for (const auto& [group, type] :
         {std::pair{32, float16}, {64, bfloat16}, {96, float16}, {128, float32}}) {
      for (const bool zero_points : {false, true}) {
        check_stored(kernels, {.rows = 37,
                               .columns = (2 * group) - 5,
                               .panel_rows = kernels.panel_rows,
                               .type = type,
                               .integer_bits = bits,
                               .group = group,
                               .zero_points = zero_points});
      }
    }
  }
}

void test_quantization(const Kernels& kernels) {
  Backend backend(kernels, 2, false);
  for (const auto& [bits, group, most_error] : {std::tuple{8, 320, 0.008}, {4, 32, 0.088}}) {
    const Layout layout{.rows = 50,
                        .columns = 300,
                        .panel_rows = kernels.panel_rows,
                        .type = float16,
                        .integer_bits = bits,
                        .group = group};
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
