// Arm NEON with the dot product extension.
#include <arm_neon.h>

#include "isa/isa.h"

namespace native {
namespace {

constexpr int kLanes = 4;
constexpr int kPanelVectors = 4;
constexpr int kFloatTile = 5;
constexpr int kIntTile = 4;
constexpr bool kCentersInt8 = true;
constexpr bool kAccumulatesInInt16 = false;

using Floats = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));
using Words = std::uint32_t __attribute__((vector_size(16)));

Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

Floats load_float16(const std::byte* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }

void narrow_to_float16(Floats values, std::byte* to) { store(to, vcvt_f16_f32(values)); }

Ints load_int8(const std::byte* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(load<int>(from))))));
}

void narrow_to_int8(const Ints* values, std::int8_t* to) {
  const auto bytes = [&](int first) {
    return vmovn_s16(vcombine_s16(vmovn_s32(values[first]), vmovn_s32(values[first + 1])));
  };
  store(to, vcombine_s8(bytes(0), bytes(2)));
}

Ints dot_signed(Ints sum, Words a, Words b) {
  return vdotq_s32(sum, vreinterpretq_s8_u32(a), vreinterpretq_s8_u32(b));
}

struct Int8Weights {
  Words centered;
  static Int8Weights from(Words levels) { return {levels ^ 0x80808080U}; }
};

Ints dot_int8(Ints sum, Int8Weights weights, Words x) {
  return dot_signed(sum, weights.centered, x);
}

Ints dot_narrow(Ints sum, Words low, Words x_low, Words high, Words x_high) {
  return dot_signed(dot_signed(sum, low, x_low), high, x_high);
}

Words look_up(const std::uint8_t* table, Words indices) {
  return vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_u32(indices)));
}

}  // namespace
}  // namespace native

#include "kernels/all.h"

native::Kernels native::neon_kernels() { return make_kernels("neon"); }
