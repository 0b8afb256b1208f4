// A test is a function that runs once for each instruction set that the CPU has.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "backend.h"
#include "kernels/reference.h"
#include "micro_batch.h"

namespace native::testing {

using reference::Row;
using reference::Values;

void test_elementwise(const Kernels& kernels);
void test_float_types(const Kernels& kernels);
void test_float_matrices(const Kernels& kernels);
void test_stored_integer_formats(const Kernels& kernels);
void test_stored_two_level_formats(const Kernels& kernels);
void test_stored_float_formats(const Kernels& kernels);
void test_quantization(const Kernels& kernels);
void test_attention(const Kernels& kernels);
void test_bidirectional_attention(const Kernels& kernels);
void test_lora(const Kernels& kernels);
void test_primitives(const Kernels& kernels);
void test_causal_conv(const Kernels& kernels);
void test_recurrence(const Kernels& kernels);
void test_head_linear(const Kernels& kernels);
void test_experts(const Kernels& kernels);
void test_experts_on_logit_rows(const Kernels& kernels);
void test_program(const Kernels& kernels);
void test_encoder_program(const Kernels& kernels);
void test_thread_pool(const Kernels& kernels);

void expect(bool holds, const std::string& what);
// Each error may be `tolerance` times 1 plus the value's size.
void expect_near(Values found, Values expected, double tolerance, const std::string& what);
void expect_refused(const std::function<void()>& run, const std::string& what);

// From one seeded generator.
Row random_row(std::size_t size, float deviation = 1);
std::vector<Row> random_rows(int count, std::size_t size, float deviation = 1);
int random_below(int limit);

// Some tokens of one sequence.
struct SingleSequence {
  std::vector<std::int32_t> ids;
  std::int32_t past = 0;
  std::vector<std::int32_t> block_table = {};  // NOLINT(*-member-init): GCC warns.
  std::int32_t read_slot = 0;
  std::int32_t write_slot = 0;
  std::int32_t query_start[2] = {0, static_cast<std::int32_t>(ids.size())};

  // Its positions are its ids. It points into this.
  Batch batch() const;
};

// 0, 1, 2 and so on.
std::vector<std::int32_t> arange(int count);
Row flattened(const std::vector<Row>& rows);
// `values` are float32 matrices of that layout's shape, end to end.
std::vector<std::byte> packed(Backend& backend, const Row& values, const Layout& layout);
std::vector<Row> unpacked(const Matrix& matrix);

}  // namespace native::testing
