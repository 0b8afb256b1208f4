// For any CPU: the compiler's generic vectors.
#include "isa/isa.h"

namespace native {
namespace {

constexpr int kLanes = 4;
constexpr int kPanelVectors = 4;
constexpr int kFloatTile = 2;
constexpr int kIntTile = 2;
constexpr bool kCentersInt8 = false;
constexpr bool kAccumulatesInInt16 = false;

using Floats = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));
using Words = std::uint32_t __attribute__((vector_size(16)));
using Shorts = std::int16_t __attribute__((vector_size(16)));

Floats fma(Floats a, Floats b, Floats c) { return (a * b) + c; }

Floats load_float16(const std::byte* from) {
  Floats values{};
  for (int i = 0; i < kLanes; ++i) values[i] = from_float16(load<std::uint16_t>(from + (2 * i)));
  return values;
}

void narrow_to_float16(Floats values, std::byte* to) {
  for (int i = 0; i < kLanes; ++i) store(to + (2 * i), to_float16(values[i]));
}

Ints load_int8(const std::byte* from) {
  using Bytes = std::int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(from), Ints);
}

void narrow_to_int8(const Ints* values, std::int8_t* to) {
  for (int i = 0; i < kHalfChunk; ++i) {
    to[i] = static_cast<std::int8_t>(values[i / kLanes][i % kLanes]);
  }
}

// Even and odd bytes apart, since one product of bytes just fits 16 bits.
struct Int8Weights {
  Shorts even;
  Shorts odd;

  static Int8Weights from(Words levels) {
    return {.even = std::bit_cast<Shorts>(levels & 0x00ff00ffU),
            .odd = std::bit_cast<Shorts>((levels >> 8) & 0x00ff00ffU)};
  }
};

Ints sum_of_pairs(Shorts products) {
  const auto words = std::bit_cast<Words>(products);
  return (std::bit_cast<Ints>(words << 16) >> 16) + (std::bit_cast<Ints>(words) >> 16);
}

Ints dot_int8(Ints sum, Int8Weights weights, Words x) {
  return sum + sum_of_pairs(weights.even * (std::bit_cast<Shorts>(x << 8) >> 8)) +
         sum_of_pairs(weights.odd * (std::bit_cast<Shorts>(x) >> 8));
}

Ints dot_narrow(Ints sum, Words low, Words x_low, Words high, Words x_high) {
  return dot_int8(dot_int8(sum, Int8Weights::from(low), x_low), Int8Weights::from(high), x_high);
}

Words look_up(const std::uint8_t* table, Words indices) {
  auto bytes = std::bit_cast<std::array<std::uint8_t, sizeof(Words)>>(indices);
  for (std::uint8_t& byte : bytes) byte = table[byte];
  return std::bit_cast<Words>(bytes);
}

}  // namespace
}  // namespace native

#include "kernels/all.h"

native::Kernels native::portable_kernels() { return make_kernels("portable"); }
