// AVX-512 with VNNI and, where `Kernels::multiplies_bfloat16` is set, with BF16.
#include <immintrin.h>

#include "isa/isa.h"

#define NATIVE_HAS_BFLOAT16_DOT

namespace native {
namespace {

constexpr int kLanes = 16;
constexpr int kPanelVectors = 2;
constexpr int kFloatTile = 8;
constexpr int kIntTile = 8;
constexpr bool kCentersInt8 = false;
constexpr bool kAccumulatesInInt16 = false;

using Floats = float __attribute__((vector_size(64)));
using Ints = std::int32_t __attribute__((vector_size(64)));
using Words = std::uint32_t __attribute__((vector_size(64)));

Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// Masked with all ones, since GCC 12 finds an uninitialized value in the plain intrinsics.
Floats load_float16(const std::byte* from) {
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
}

void narrow_to_float16(Floats values, std::byte* to) {
  store(to, _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
}

Ints load_int8(const std::byte* from) {
  return std::bit_cast<Ints>(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from)));
}

void narrow_to_int8(const Ints* values, std::int8_t* to) {
  store(to, _mm512_maskz_cvtepi32_epi8(0xffff, std::bit_cast<__m512i>(*values)));
}

struct Int8Weights {
  Words levels;
  static Int8Weights from(Words levels) { return {levels}; }
};

// In assembly, since around the intrinsics GCC copies each sum to another register and back.
Ints dot_int8(Ints sum, Int8Weights weights, Words x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights.levels), "v"(x));
  return sum;
}

Floats dot_bfloat16(Floats sum, Words weights, Words x) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
  return sum;
}

Ints dot_narrow(Ints sum, Words low, Words x_low, Words high, Words x_high) {
  return dot_int8(dot_int8(sum, {low}, x_low), {high}, x_high);
}

Words look_up(const std::uint8_t* table, Words indices) {
  const __m512i entries = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table));
  return std::bit_cast<Words>(_mm512_shuffle_epi8(entries, std::bit_cast<__m512i>(indices)));
}

}  // namespace
}  // namespace native

#include "kernels/all.h"

native::Kernels native::avx512_kernels() { return make_kernels("avx512"); }
