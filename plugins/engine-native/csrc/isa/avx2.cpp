// AVX2 with FMA and F16C.
#include <immintrin.h>

#include "isa/isa.h"

namespace native {
namespace {

constexpr int kLanes = 8;
constexpr int kPanelVectors = 2;
constexpr int kFloatTile = 4;
constexpr int kIntTile = 4;
constexpr bool kCentersInt8 = true;
constexpr bool kAccumulatesInInt16 = true;

using Floats = float __attribute__((vector_size(32)));
using Ints = std::int32_t __attribute__((vector_size(32)));
using Words = std::uint32_t __attribute__((vector_size(32)));

Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

Floats load_float16(const std::byte* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

void narrow_to_float16(Floats values, std::byte* to) {
  store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

Ints load_int8(const std::byte* from) {
  return std::bit_cast<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<std::int64_t>(from))));
}

void narrow_to_int8(const Ints* values, std::int8_t* to) {
  const __m256i shorts =
      _mm256_packs_epi32(std::bit_cast<__m256i>(values[0]), std::bit_cast<__m256i>(values[1]));
  const __m128i bytes =
      _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
  store(to, _mm_shuffle_epi32(bytes, 0b11'01'10'00));
}

__m256i raw(Words words) { return std::bit_cast<__m256i>(words); }

Ints add_pairs(Ints sum, __m256i pairs) {
  sum += std::bit_cast<Ints>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  // Otherwise GCC would reorder the additions, and keep all products on the stack until the last.
  asm("" : "+x"(sum));
  return sum;
}

// Two products of unsigned levels would overflow 16 bits. So the weights are centered, and their
// signs move to the activations.
struct Int8Weights {
  __m256i signs;
  __m256i magnitudes;

  static Int8Weights from(Words levels) {
    const __m256i centered = raw(levels ^ 0x80808080U);
    return {.signs = centered, .magnitudes = _mm256_abs_epi8(centered)};
  }
};

Ints dot_int8(Ints sum, Int8Weights weights, Words x) {
  const __m256i signed_x = _mm256_sign_epi8(raw(x), weights.signs);
  return add_pairs(sum, _mm256_maddubs_epi16(weights.magnitudes, signed_x));
}

Ints dot_narrow(Ints sum, Words low, Words x_low, Words high, Words x_high) {
  return add_pairs(sum, _mm256_add_epi16(_mm256_maddubs_epi16(raw(low), raw(x_low)),
                                         _mm256_maddubs_epi16(raw(high), raw(x_high))));
}

Words look_up(const std::uint8_t* table, Words indices) {
  const __m256i entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return std::bit_cast<Words>(_mm256_shuffle_epi8(entries, raw(indices)));
}

}  // namespace
}  // namespace native

#include "kernels/all.h"

native::Kernels native::avx2_kernels() { return make_kernels("avx2"); }
