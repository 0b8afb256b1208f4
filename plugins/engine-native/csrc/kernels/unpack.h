// Reads a quantized panel: its scales as floats, and its codes as levels or as weights.
#pragma once

#include "kernels/prefetcher.h"
#include "kernels/vectors.h"

namespace native {
namespace {

// One slot of a panel's codes, which an inner loop reads in each iteration.
constexpr int kSlotBytes = kPanelVectors * kVectorBytes;

template <Codes kCodes, int kColumns>
constexpr int code_bytes() {
  return kColumns * kPanelRows * bits_of(kCodes) / 8;
}

// From the highest byte of each lane.
NATIVE_INLINE Floats from_e4m3(Words bits) {
  const auto moved = std::bit_cast<Words>(std::bit_cast<Ints>(bits) >> 4);
  return std::bit_cast<Floats>(moved & 0x87f00000U) * kE4m3Factor;
}

// One vector of a group's scales or shifts.
template <ScaleType kType>
NATIVE_INLINE Floats load_scales(const std::byte* group, int vector) {
  using enum ScaleType;
  const std::byte* from = group + (vector * kLanes * size_of(kType));
  if constexpr (kType == float32) return load_floats(from, FloatType::float32);
  if constexpr (kType == float16) return load_floats(from, FloatType::float16);
  if constexpr (kType == bfloat16) return load_floats(from, FloatType::bfloat16);
  if constexpr (kType == int8) return to_floats(load_int8(from));
  const Words highest = std::bit_cast<Words>(load_int8(from)) << 24;
  return kType == e4m3 ? from_e4m3(highest) : std::bit_cast<Floats>(highest >> 1);
}

// A panel's header as floats, with which a weight is `scale * (level - zero level) + offset`.
// Each group has a scale for every row and then, unless it is symmetric, an offset.
struct PanelScales {
  const float* next;
  bool has_offsets;

  NATIVE_INLINE Floats scale(int vector) const { return load<Floats>(next + (vector * kLanes)); }
  NATIVE_INLINE Floats offset(int vector) const { return scale(kPanelVectors + vector); }
  NATIVE_INLINE void next_group() { next += has_offsets ? 2 * kPanelRows : kPanelRows; }
};

template <ScaleType kType>
void widen_header(const Layout layout, const std::byte* header, Prefetcher prefetcher, float* out) {
  const int groups = layout.groups();
  const int groups_in_super = layout.groups_in_super();
  const std::size_t group_bytes = layout.group_bytes();
  const std::byte* fetched_for = header;
  for (int first = 0; first < groups; first += groups_in_super) {
    Floats scale_factor[kPanelVectors];
    Floats offset_factor[kPanelVectors];
    NATIVE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      scale_factor[v] = splat(level_step(layout.codes));
      offset_factor[v] = splat(1);
      if (layout.super_group == 0) continue;
      const std::byte* factors = header + (v * kLanes * size_of(layout.type));
      scale_factor[v] *= load_floats(factors, layout.type);
      if (layout.shift == Shift::offsets) {
        offset_factor[v] = load_floats(factors + layout.factor_bytes(), layout.type);
      }
    }
    header += layout.super_group_bytes();

    for (int group = first; group < std::min(groups, first + groups_in_super); ++group) {
      const std::byte* shifts = header + (kPanelRows * size_of(kType));
      NATIVE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const Floats scale = load_scales<kType>(header, v) * scale_factor[v];
        store(out + (v * kLanes), scale);
        float* offset = out + kPanelRows + (v * kLanes);
        if (layout.shift == Shift::offsets) {
          store(offset, load_scales<kType>(shifts, v) * offset_factor[v]);
        } else if (layout.shift == Shift::zero_points) {
          store(offset, -scale * load_scales<ScaleType::int8>(shifts, v));
        }
      }
      out += layout.shift == Shift::symmetric ? kPanelRows : 2 * kPanelRows;
      header += group_bytes;
      for (; fetched_for < header; fetched_for += 64) prefetcher.advance<64>();
    }
  }
}

// Once for a panel, so that the tiles need not know how scales are stored.
PanelScales read_scales(const Layout& layout, const std::byte* panel, Prefetcher prefetcher,
                        float* out) {
  using enum ScaleType;
  switch (layout.scale_type) {
    case float32: widen_header<float32>(layout, panel, prefetcher, out); break;
    case float16: widen_header<float16>(layout, panel, prefetcher, out); break;
    case bfloat16: widen_header<bfloat16>(layout, panel, prefetcher, out); break;
    case e4m3: widen_header<e4m3>(layout, panel, prefetcher, out); break;
    case e8m0: widen_header<e8m0>(layout, panel, prefetcher, out); break;
    case int8: widen_header<int8>(layout, panel, prefetcher, out); break;
  }
  return {.next = out, .has_offsets = layout.shift != Shift::symmetric};
}

// One vector of a quad, with a level (or FP8's bits) in each byte. `quad` is a constant.
template <Codes kCodes>
NATIVE_INLINE Words load_levels(const std::byte* codes, int quad, int vector) {
  constexpr int kBits = bits_of(kCodes);
  const auto words = [&](int slot) {
    return load<Words>(codes + (slot * kSlotBytes) + (vector * kVectorBytes));
  };
  const QuadPosition at = quad_position(kBits, quad);
  if constexpr (kBits == 8) return words(at.slot);
  const Words low = (words(at.slot) >> at.shift) & in_each_byte(0x0f);
  if constexpr (kCodes == Codes::e2m1) return look_up(kLevelOfE2m1.data(), low);
  if constexpr (kBits == 4) return low;
  const Words high = at.high_shift < 4 ? words(at.high_slot) << (4 - at.high_shift)
                                       : words(at.high_slot) >> (at.high_shift - 4);
  return low | (high & in_each_byte((1 << kBits) - 16));
}

// A panel's weights as a panel of float32, for activations that are not rounded to integers.
template <Codes kCodes>
void dequantize_panel(const Layout& layout, const std::byte* codes, PanelScales scales,
                      Prefetcher prefetcher, float* out) {
  constexpr int kColumns = kCodes == Codes::uint5 ? kChunk : kHalfChunk;
  const int zero_level = layout.zero_level();
  const float* end = out + (layout.padded_columns() * kPanelRows);
  for (int group = layout.groups(); group > 0; --group, scales.next_group()) {
    for (int left = layout.group; left > 0; left -= kColumns) {
      prefetcher.advance<code_bytes<kCodes, kColumns>()>();
      NATIVE_UNROLL_BY(1)
      for (int v = 0; v < kPanelVectors; ++v) {
        const Floats scale = scales.scale(v);
        const Floats offset = scales.has_offsets ? scales.offset(v) : Floats{};
        NATIVE_UNROLL
        for (int quad = 0; quad < kColumns / 4; ++quad) {
          const Words four = load_levels<kCodes>(codes, quad, v);
          NATIVE_UNROLL
          for (int i = 0; i < 4; ++i) {
            const Floats value =
                kCodes == Codes::e4m3
                    ? from_e4m3(four << (24 - (8 * i)))
                    : to_floats(std::bit_cast<Ints>((four >> (8 * i)) & 0xff) - zero_level);
            store(out + ((4 * quad + i) * kPanelRows) + (v * kLanes), fma(value, scale, offset));
          }
        }
      }
      codes += code_bytes<kCodes, kColumns>();
      out += kColumns * kPanelRows;
    }
  }
  std::fill_n(out, end - out, 0.0F);
}

// Calls `body` with the codes as a constant.
template <class Body>
NATIVE_INLINE void with_codes(Codes codes, Body body) {
  using enum Codes;
  switch (codes) {
    case uint4: return body(std::integral_constant<Codes, uint4>{});
    case uint5: return body(std::integral_constant<Codes, uint5>{});
    case uint6: return body(std::integral_constant<Codes, uint6>{});
    case uint8: return body(std::integral_constant<Codes, uint8>{});
    case e2m1: return body(std::integral_constant<Codes, e2m1>{});
    case e4m3: return body(std::integral_constant<Codes, e4m3>{});
    case none: return;
  }
}

}  // namespace
}  // namespace native
