#include <cmath>
#include <iostream>
#include <random>
#include <stdexcept>
#include <utility>

#include "packing.h"
#include "testing.h"

namespace native::testing {
namespace {

int failures = 0;

std::mt19937& generator() {
  static std::mt19937 seeded(0);  // NOLINT(*-random-generator-seed)
  return seeded;
}

}  // namespace

void expect(bool holds, const std::string& what) {
  if (!holds && ++failures <= 20) std::cout << "FAILED: " << what << '\n';
}

void expect_near(Values found, Values expected, double tolerance, const std::string& what) {
  if (found.size() != expected.size()) return expect(false, what + ": the sizes differ");
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (!(std::fabs(found[i] - expected[i]) <= tolerance * (1 + std::fabs(expected[i])))) {
      return expect(false, what + ": " + std::to_string(found[i]) + " for " +
                               std::to_string(expected[i]) + " at " + std::to_string(i));
    }
  }
}

void expect_refused(const std::function<void()>& run, const std::string& what) {
  try {
    run();
  } catch (const std::invalid_argument&) {
    return;
  }
  expect(false, what + " was not refused");
}

Row random_row(std::size_t size, float deviation) {
  std::normal_distribution<float> normal(0, deviation);
  return reference::generate(size, [&](std::size_t) { return normal(generator()); });
}

std::vector<Row> random_rows(int count, std::size_t size, float deviation) {
  std::vector<Row> rows(count);
  for (Row& row : rows) row = random_row(size, deviation);
  return rows;
}

int random_below(int limit) { return static_cast<int>(generator()() % limit); }

Batch SingleSequence::batch() const {
  std::vector<Indices> groups;
  if (!block_table.empty()) groups.emplace_back(block_table);
  return {.token_ids = ids,
          .positions = ids,
          .rope_positions = ids,
          .logit_rows = {},
          .query_start = query_start,
          .past_lens = {&past, 1},
          .block_tables = groups,
          .read_slots = {&read_slot, 1},
          .write_slots = {&write_slot, 1}};
}

std::vector<std::int32_t> arange(int count) {
  std::vector<std::int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

Row flattened(const std::vector<Row>& rows) {
  Row all;
  for (const Row& row : rows) all.insert(all.end(), row.begin(), row.end());
  return all;
}

std::vector<std::byte> packed(Backend& backend, const Row& values, const Layout& layout) {
  const std::size_t size = static_cast<std::size_t>(layout.rows) * layout.columns;
  std::vector<std::byte> data(values.size() / size * layout.bytes());
  for (std::size_t i = 0; i < values.size() / size; ++i) {
    pack_matrix(backend.pool, reinterpret_cast<const std::byte*>(&values[i * size]),
                FloatType::float32, layout, &data[i * layout.bytes()]);
  }
  return data;
}

std::vector<Row> unpacked(const Matrix& matrix) {
  std::vector<Row> rows(matrix.layout.rows, Row(matrix.layout.columns));
  for (int row = 0; row < matrix.layout.rows; ++row) read_row(matrix, row, rows[row].data());
  return rows;
}

}  // namespace native::testing

int main() {  // NOLINT(bugprone-exception-escape)
  using namespace native::testing;
  for (const native::Kernels& kernels : native::supported_kernels()) {
    const int before = failures;
    for (const auto test :
         {test_elementwise, test_float_types, test_float_matrices, test_stored_integer_formats,
          test_stored_two_level_formats, test_stored_float_formats, test_quantization,
          test_attention, test_bidirectional_attention, test_lora, test_primitives,
          test_causal_conv, test_recurrence, test_head_linear, test_experts,
          test_experts_on_logit_rows, test_program, test_encoder_program, test_thread_pool}) {
      test(kernels);
    }
    std::cout << kernels.name << (failures == before ? ": passed" : ": failed") << '\n';
  }
  return failures == 0 ? 0 : 1;
}
