#include "matrix.h"

#include <algorithm>

namespace native {
namespace {

// Of int4, a byte holds column c in its low half and column c + 4 in its high half.
int level_offset(const Layout& layout, int row, int column) {
  const int together = 32 / layout.integer_bits;
  return ((column / together * layout.panel_rows + row) * 4) + (column % 4);
}

std::size_t group_offset(const Layout& layout, int row, int group) {
  return (row / layout.panel_rows * layout.panel_bytes()) + (group * layout.group_bytes());
}

template <FloatType kType>
void write_floats(const Layout& layout, std::byte* panel, int lane, const float* values) {
  const int panel_rows = layout.panel_rows;
  for (int column = 0, end = layout.columns; column < end; ++column) {
    store_float(panel + float_offset(kType, panel_rows, lane, column), kType, values[column]);
  }
}

template <FloatType kType>
void read_floats(const Layout& layout, const std::byte* panel, int lane, float* values) {
  for (int column = 0; column < layout.columns; ++column) {
    values[column] =
        load_float(panel + float_offset(kType, layout.panel_rows, lane, column), kType);
  }
}

}  // namespace

void write_float_row(const Layout& layout, std::byte* data, int row, const float* values) {
  using enum FloatType;
  std::byte* panel = data + group_offset(layout, row, 0);
  const int lane = row % layout.panel_rows;
  switch (layout.type) {
    case float32: return write_floats<float32>(layout, panel, lane, values);
    case float16: return write_floats<float16>(layout, panel, lane, values);
    case bfloat16: return write_floats<bfloat16>(layout, panel, lane, values);
  }
}

void write_integer_row(const Layout& layout, std::byte* data, int row, const std::uint8_t* levels,
                       const float* scales, const float* zero_points) {
  const int lane = row % layout.panel_rows;
  const int together = 32 / layout.integer_bits;
  for (int group = 0; group < layout.groups(); ++group) {
    std::byte* start = data + group_offset(layout, row, group);
    std::byte* scale = start + (lane * size_of(layout.type));
    store_float(scale, layout.type, scales[group]);
    if (layout.zero_points) {
      store_float(scale + layout.scale_bytes(), layout.type, zero_points[group]);
    }
    std::byte* to = start + layout.header_bytes() + (4 * lane);
    for (int column = 0; column < layout.group; column += together) {
      auto word = load<std::uint32_t>(levels);
      if (layout.integer_bits == 4) word |= load<std::uint32_t>(levels + 4) << 4;
      store(to, word);
      to += 4 * layout.panel_rows;
      levels += together;
    }
  }
}

void read_row(const Matrix& matrix, int row, float* values) {
  using enum FloatType;
  const Layout layout = matrix.layout;
  const int lane = row % layout.panel_rows;
  if (layout.integer_bits == 0) {
    const std::byte* panel = matrix.panel(row / layout.panel_rows);
    switch (layout.type) {
      case float32: return read_floats<float32>(layout, panel, lane, values);
      case float16: return read_floats<float16>(layout, panel, lane, values);
      case bfloat16: return read_floats<bfloat16>(layout, panel, lane, values);
    }
  }
  const int mask = (1 << layout.integer_bits) - 1;
  for (int group = 0; group < layout.groups(); ++group) {
    const std::byte* start = matrix.data + group_offset(layout, row, group);
    const std::byte* header = start + (lane * size_of(layout.type));
    const float scale = load_float(header, layout.type);
    const float zero = layout.zero_points ? load_float(header + layout.scale_bytes(), layout.type)
                                          : static_cast<float>(layout.middle_level());
    const int count = std::min(layout.group, layout.columns - (group * layout.group));
    for (int first = 0; first < count; first += 4) {
      const std::byte* bytes = start + layout.header_bytes() + level_offset(layout, lane, first);
      const int shift = layout.integer_bits == 4 ? first & 4 : 0;
      for (int i = 0; i < std::min(4, count - first); ++i) {
        const int level = (std::to_integer<int>(bytes[i]) >> shift) & mask;
        *values++ = scale * (static_cast<float>(level) - zero);
      }
    }
  }
}

}  // namespace native
