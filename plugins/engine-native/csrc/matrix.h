// The memory layout of a weight matrix.
//
// Rows are interleaved in panels, so that each lane of a vector owns one output and no sum crosses
// lanes. Within a panel, a row's next few columns stand together, as many as fill 32 bits or, of
// float16, as one instruction multiplies into a lane.
//
// A quantized panel holds its header and then its codes. The header has, for each super group, the
// factors of its scales and of its offsets, and then for each of its groups the scales and the
// shifts. Each of these is there for every row, or not at all. A weight is
// `scale * (level - zero point)` or `scale * level + offset`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "codes.h"
#include "floats.h"

namespace native {

// Kernels take this many columns at a time. Columns are padded with zeros to a multiple of it.
constexpr int kChunk = 32;
constexpr int kHalfChunk = kChunk / 2;

// Zero points are stored as int8, minus the middle level. Offsets have the type of the scales.
enum class Shift : std::uint8_t { symmetric, zero_points, offsets };

struct Layout {
  int rows = 0;
  int columns = 0;
  int panel_rows = 0;
  // The type of the weights or, if they are quantized, of the super groups' factors.
  FloatType type = FloatType::float32;

  Codes codes = Codes::none;
  // The columns that share a scale: a multiple of kChunk or, for uint6 and e2m1, of kHalfChunk.
  int group = kChunk;
  ScaleType scale_type = ScaleType::float32;
  Shift shift = Shift::symmetric;
  // The columns whose scales share a factor: a multiple of `group`, or 0 if there are no factors.
  int super_group = 0;
  // Whether the panels are followed by the input that each column multiplies, as int32.
  bool permuted = false;

  bool quantized() const { return codes != Codes::none; }
  int panels() const { return ceil_div(rows, panel_rows); }
  int groups() const { return ceil_div(columns, group); }
  int super_groups() const { return super_group != 0 ? ceil_div(columns, super_group) : 0; }
  int groups_in_super() const { return super_group != 0 ? super_group / group : groups(); }
  int padded_columns() const { return round_up(groups() * group, kChunk); }

  // What is subtracted from each level, apart from a group's own shift.
  int zero_level() const { return shift == Shift::offsets ? 0 : middle_level(codes); }
  // The columns whose activations share a scale when they are rounded. They never span two groups.
  int input_group() const {
    if (codes == Codes::uint6 || group % kChunk != 0) return kHalfChunk;
    return group % (2 * kChunk) == 0 ? 2 * kChunk : kChunk;
  }

  std::size_t factor_bytes() const { return static_cast<std::size_t>(panel_rows) * size_of(type); }
  std::size_t super_group_bytes() const {
    if (super_group == 0) return 0;
    return shift == Shift::offsets ? 2 * factor_bytes() : factor_bytes();
  }
  std::size_t scale_bytes() const {
    return static_cast<std::size_t>(panel_rows) * size_of(scale_type);
  }
  std::size_t group_bytes() const {
    if (shift == Shift::offsets) return 2 * scale_bytes();
    return scale_bytes() + (shift == Shift::zero_points ? panel_rows : 0);
  }
  // In whole cache lines.
  std::size_t header_bytes() const {
    if (!quantized()) return 0;
    return ((super_groups() * super_group_bytes()) + (groups() * group_bytes()) + 63) / 64 * 64;
  }
  std::size_t body_bytes() const {
    const int bits = quantized() ? bits_of(codes) : 8 * size_of(type);
    return static_cast<std::size_t>(panel_rows) * padded_columns() * bits / 8;
  }
  std::size_t panel_bytes() const { return header_bytes() + body_bytes(); }
  std::size_t order_bytes() const { return permuted ? round_up(4 * columns, 64) : 0; }
  std::size_t bytes() const { return (panel_bytes() * panels()) + order_bytes(); }
};

struct Matrix {
  Layout layout;
  const std::byte* data = nullptr;

  const std::byte* panel(int index) const { return data + (index * layout.panel_bytes()); }
  // Null unless it is permuted.
  const std::int32_t* input_order() const {
    if (!layout.permuted) return nullptr;
    return reinterpret_cast<const std::int32_t*>(panel(layout.panels()));
  }
};

// A model's matrix. It has several parts if it was fused from matrices of different layouts.
struct FusedMatrix {
  std::vector<Matrix> parts;

  int columns() const { return parts.front().layout.columns; }
  int rows() const {
    int count = 0;
    for (const Matrix& part : parts) count += part.layout.rows;
    return count;
  }
};

// Matrices of one shape: one for each expert, or for each head.
using Stack = std::vector<FusedMatrix>;

// A float's byte offset within its panel. The KV cache is made of such panels too.
constexpr int float_offset(FloatType type, int panel_rows, int row, int column) {
  if (type == FloatType::bfloat16) return 2 * ((column / 2 * panel_rows + row) * 2 + column % 2);
  return size_of(type) * (column * panel_rows + row);
}

// Panels of floats whose columns are padded only to a pair, since an adapter's rank is often less
// than a chunk.
struct LoraPanels {
  int rows = 0;
  int columns = 0;
  int panel_rows = 1;
  FloatType type = FloatType::float32;
  std::byte* data = nullptr;

  int panels() const { return ceil_div(rows, panel_rows); }
  std::size_t panel_bytes() const {
    return static_cast<std::size_t>(panel_rows) * round_up(columns, 2) * size_of(type);
  }
  std::size_t bytes() const { return panel_bytes() * panels(); }
  std::byte* panel(int index) const { return data + (index * panel_bytes()); }
};

// Quantized rows, one after another, as in `engine.contract.PackedValues`. A row has a code for
// each column of its groups. Arrays that the layout does not use are not read.
struct QuantizedRows {
  const std::uint8_t* codes = nullptr;
  const float* scales = nullptr;
  // Zero points or offsets.
  const float* shifts = nullptr;
  const float* super_scales = nullptr;
  const float* super_offsets = nullptr;

  QuantizedRows from(const Layout& layout, std::size_t row) const;
};

// These lay out one row. The matrix's memory starts as zeros.
void write_float_row(const Layout& layout, std::byte* data, int row, const float* values);
void write_quantized_row(const Layout& layout, std::byte* data, int row,
                         const QuantizedRows& values);

// Dequantizes one row, and undoes any permutation of its columns.
void read_row(const Matrix& matrix, int row, float* values);
void read_row(const FusedMatrix& matrix, int row, float* values);

}  // namespace native
