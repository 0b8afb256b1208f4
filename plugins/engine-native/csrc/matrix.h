// How a weight matrix lies in memory.
//
// Rows are interleaved in panels, so that each lane of a vector owns one output and no sum crosses
// lanes. Within a panel, a row's next few columns stand together, as many as one instruction
// multiplies into a lane: 1 of float32 or float16, 2 of bfloat16, 4 of int8 and 8 of int4.
//
// A panel of integers is a run of groups. Each holds a scale for every row, then a zero point for
// every row if there are any, then unsigned levels. A weight is `scale * (level - zero point)`.
#pragma once

#include <cstddef>
#include <cstdint>

#include "floats.h"

namespace native {

// Kernels take columns this many at a time. Columns are padded with zeros to a multiple of it.
constexpr int kChunk = 32;

struct Layout {
  int rows = 0;
  int columns = 0;
  int panel_rows = 0;
  // Of the weights or, for integers, of their scales and zero points.
  FloatType type = FloatType::float32;
  // 8 or 4 for integers, and 0 for floats.
  int integer_bits = 0;
  // The columns that share a scale: a multiple of kChunk.
  int group = kChunk;
  // Without them the zero point is `middle_level()`.
  bool zero_points = false;

  int panels() const { return ceil_div(rows, panel_rows); }
  int padded_columns() const { return round_up(columns, group); }
  int groups() const { return ceil_div(columns, group); }
  int middle_level() const { return 1 << (integer_bits - 1); }

  std::size_t scale_bytes() const { return static_cast<std::size_t>(panel_rows) * size_of(type); }
  std::size_t header_bytes() const {
    if (integer_bits == 0) return 0;
    return zero_points ? 2 * scale_bytes() : scale_bytes();
  }
  std::size_t group_bytes() const {
    const int bits = integer_bits != 0 ? integer_bits : 8 * size_of(type);
    return header_bytes() + (static_cast<std::size_t>(panel_rows) * group * bits / 8);
  }
  std::size_t panel_bytes() const { return group_bytes() * groups(); }
  std::size_t bytes() const { return panel_bytes() * panels(); }
};

struct Matrix {
  Layout layout;
  const std::byte* data = nullptr;

  const std::byte* panel(int index) const { return data + (index * layout.panel_bytes()); }
};

// Where a float is within its panel. The KV cache is made of such panels too.
constexpr int float_offset(FloatType type, int panel_rows, int row, int column) {
  if (type == FloatType::bfloat16) return 2 * ((column / 2 * panel_rows + row) * 2 + column % 2);
  return size_of(type) * (column * panel_rows + row);
}

// Lays out one row. The matrix's memory starts as zeros.
void write_float_row(const Layout& layout, std::byte* data, int row, const float* values);

// Lays out one row that is quantized already, with a scale (and zero point) for each group.
void write_integer_row(const Layout& layout, std::byte* data, int row, const std::uint8_t* levels,
                       const float* scales, const float* zero_points);

void read_row(const Matrix& matrix, int row, float* values);

}  // namespace native
