// A test is a function that runs once for each instruction set that the CPU has.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "backend.h"
#include "kernels/reference.h"

namespace native::testing {

using reference::Row;
using reference::Values;

void test_elementwise(const Kernels& kernels);
void test_float_types(const Kernels& kernels);
void test_float_matrices(const Kernels& kernels);
void test_stored_integer_formats(const Kernels& kernels);
void test_quantization(const Kernels& kernels);
void test_attention(const Kernels& kernels);
void test_experts(const Kernels& kernels);
void test_program(const Kernels& kernels);
void test_thread_pool(const Kernels& kernels);

void expect(bool holds, const std::string& what);
// Each error may be `tolerance` times 1 plus the value's size.
void expect_near(Values found, Values expected, double tolerance, const std::string& what);

// From one seeded generator.
Row random_row(std::size_t size, float deviation = 1);
std::vector<Row> random_rows(int count, std::size_t size, float deviation = 1);
int random_below(int limit);

Row flattened(const std::vector<Row>& rows);
// `values` are float32 matrices of that layout's shape, end to end.
std::vector<std::byte> packed(Backend& backend, const Row& values, const Layout& layout);
std::vector<Row> unpacked(const Matrix& matrix);

}  // namespace native::testing
