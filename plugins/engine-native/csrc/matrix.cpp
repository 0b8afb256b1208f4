#include "matrix.h"

#include <algorithm>

namespace native {
namespace {

std::size_t panel_offset(const Layout& layout, int row) {
  return row / layout.panel_rows * layout.panel_bytes();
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

// Where one row's scale and shift for a group are in a panel's header.
struct HeaderOffsets {
  std::size_t super_scale;
  std::size_t super_offset;
  std::size_t scale;
  std::size_t shift;

  HeaderOffsets(const Layout& layout, int lane, int group) {
    const int super = layout.super_group != 0 ? group * layout.group / layout.super_group : 0;
    const std::size_t earlier = super * layout.super_group_bytes();
    const std::size_t own = earlier + layout.super_group_bytes() + (group * layout.group_bytes());
    super_scale = earlier + (lane * size_of(layout.type));
    if (super != 0) super_scale += super * layout.groups_in_super() * layout.group_bytes();
    super_offset = super_scale + layout.factor_bytes();
    scale = own + (lane * size_of(layout.scale_type));
    shift = layout.scale_bytes() + (layout.shift == Shift::offsets ? scale : own + lane);
  }
};

void write_header(const Layout layout, std::byte* panel, int lane, const QuantizedRows& values) {
  for (int group = 0, end = layout.groups(); group < end; ++group) {
    const HeaderOffsets at(layout, lane, group);
    store_scale(panel + at.scale, layout.scale_type, values.scales[group]);
    if (layout.shift == Shift::offsets) {
      store_scale(panel + at.shift, layout.scale_type, values.shifts[group]);
    } else if (layout.shift == Shift::zero_points) {
      store_scale(panel + at.shift, ScaleType::int8, values.shifts[group] - layout.zero_level());
    }
    if (layout.super_group == 0 || group % layout.groups_in_super() != 0) continue;
    const int super = group / layout.groups_in_super();
    store_float(panel + at.super_scale, layout.type, values.super_scales[super]);
    if (layout.shift == Shift::offsets) {
      store_float(panel + at.super_offset, layout.type, values.super_offsets[super]);
    }
  }
}

// `words` is the row's word in the first slot.
template <int kBits>
void write_codes(const Layout layout, std::byte* words, const std::uint8_t* codes) {
  const auto add_bits = [&](int slot, std::uint32_t bits) {
    std::byte* word = words + (4 * slot * layout.panel_rows);
    store(word, load<std::uint32_t>(word) | bits);
  };
  for (int quad = 0, end = layout.groups() * layout.group / 4; quad < end; ++quad) {
    const auto four = load<std::uint32_t>(codes + (4 * quad));
    const QuadPosition at = quad_position(kBits, quad);
    add_bits(at.slot, kBits == 8 ? four : (four & in_each_byte(0x0f)) << at.shift);
    if (kBits == 5 || kBits == 6) {
      add_bits(at.high_slot, ((four >> 4) & in_each_byte(0x0f)) << at.high_shift);
    }
  }
}

std::uint32_t read_quad(const Layout& layout, const std::byte* words, int quad) {
  const auto word = [&](int slot) {
    return load<std::uint32_t>(words + (4 * slot * layout.panel_rows));
  };
  const int bits = bits_of(layout.codes);
  const QuadPosition at = quad_position(bits, quad);
  if (bits == 8) return word(at.slot);
  const std::uint32_t high =
      (word(at.high_slot) >> at.high_shift) & in_each_byte((1 << (bits - 4)) - 1);
  return ((word(at.slot) >> at.shift) & in_each_byte(0x0f)) | (high << 4);
}

void read_quantized(const Matrix& matrix, const std::byte* panel, int lane, float* values) {
  const Layout layout = matrix.layout;
  const std::int32_t* order = matrix.input_order();
  const std::byte* words = panel + layout.header_bytes() + (4 * lane);
  for (int group = 0; group < layout.groups(); ++group) {
    const HeaderOffsets at(layout, lane, group);
    const auto factor = [&](std::size_t place) {
      return layout.super_group != 0 ? load_float(panel + place, layout.type) : 1.0F;
    };
    const float scale = load_scale(panel + at.scale, layout.scale_type) * factor(at.super_scale) *
                        level_step(layout.codes);
    float zero = layout.zero_level();
    float offset = 0;
    if (layout.shift == Shift::offsets) {
      offset = load_scale(panel + at.shift, layout.scale_type) * factor(at.super_offset);
    } else if (layout.shift == Shift::zero_points) {
      zero += load_scale(panel + at.shift, ScaleType::int8);
    }
    const int end = std::min(layout.columns, (group + 1) * layout.group);
    for (int first = group * layout.group; first < end; first += 4) {
      std::uint32_t four = read_quad(layout, words, first / 4);
      for (int column = first; column < std::min(end, first + 4); ++column, four >>= 8) {
        const std::uint8_t code = four & 0xff;
        float level = layout.codes == Codes::e2m1 ? kLevelOfE2m1[code] : code;
        if (layout.codes == Codes::e4m3) level = from_e4m3(code);
        values[order != nullptr ? order[column] : column] = (scale * (level - zero)) + offset;
      }
    }
  }
}

}  // namespace

QuantizedRows QuantizedRows::from(const Layout& layout, std::size_t row) const {
  const auto skip = [&](const auto* start, int width) {
    return start != nullptr ? start + (row * width) : nullptr;
  };
  return {.codes = skip(codes, layout.groups() * layout.group),
          .scales = skip(scales, layout.groups()),
          .shifts = skip(shifts, layout.groups()),
          .super_scales = skip(super_scales, layout.super_groups()),
          .super_offsets = skip(super_offsets, layout.super_groups())};
}

void write_float_row(const Layout& layout, std::byte* data, int row, const float* values) {
  using enum FloatType;
  std::byte* panel = data + panel_offset(layout, row);
  const int lane = row % layout.panel_rows;
  switch (layout.type) {
    case float32: return write_floats<float32>(layout, panel, lane, values);
    case float16: return write_floats<float16>(layout, panel, lane, values);
    case bfloat16: return write_floats<bfloat16>(layout, panel, lane, values);
  }
}

void write_quantized_row(const Layout& layout, std::byte* data, int row,
                         const QuantizedRows& values) {
  std::byte* panel = data + panel_offset(layout, row);
  const int lane = row % layout.panel_rows;
  write_header(layout, panel, lane, values);
  std::byte* words = panel + layout.header_bytes() + (4 * lane);
  switch (bits_of(layout.codes)) {
    case 4: return write_codes<4>(layout, words, values.codes);
    case 5: return write_codes<5>(layout, words, values.codes);
    case 6: return write_codes<6>(layout, words, values.codes);
    default: return write_codes<8>(layout, words, values.codes);
  }
}

void read_row(const Matrix& matrix, int row, float* values) {
  using enum FloatType;
  const Layout layout = matrix.layout;
  const std::byte* panel = matrix.data + panel_offset(layout, row);
  const int lane = row % layout.panel_rows;
  if (layout.quantized()) return read_quantized(matrix, panel, lane, values);
  switch (layout.type) {
    case float32: return read_floats<float32>(layout, panel, lane, values);
    case float16: return read_floats<float16>(layout, panel, lane, values);
    case bfloat16: return read_floats<bfloat16>(layout, panel, lane, values);
  }
}

void read_row(const FusedMatrix& matrix, int row, float* values) {
  for (const Matrix& part : matrix.parts) {
    if (row < part.layout.rows) return read_row(part, row, values);
    row -= part.layout.rows;
  }
}

}  // namespace native
