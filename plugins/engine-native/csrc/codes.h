// The types of a quantized matrix's codes and scales, and where a code's bits lie in a panel.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "floats.h"

namespace native {

// As `engine.contract.CodeType`. A matrix of plain floats has none.
enum class Codes : std::uint8_t { none, uint4, uint5, uint6, uint8, e2m1, e4m3 };

constexpr int bits_of(Codes codes) {
  using enum Codes;
  if (codes == uint4 || codes == e2m1) return 4;
  if (codes == uint5) return 5;
  return codes == uint6 ? 6 : 8;
}

// A level is the unsigned integer that the kernels multiply. An integer code is its own level. FP4
// is looked up here: twice its value, plus 12.
constexpr std::array<std::uint8_t, 16> kLevelOfE2m1{12, 13, 14, 15, 16, 18, 20, 24,
                                                    12, 11, 10, 9,  8,  6,  4,  0};

// The zero point of symmetric codes. FP8 has no levels.
constexpr int middle_level(Codes codes) {
  if (codes == Codes::e4m3) return 0;
  return codes == Codes::e2m1 ? kLevelOfE2m1[0] : 1 << (bits_of(codes) - 1);
}

// The difference in value between consecutive levels.
constexpr float level_step(Codes codes) { return codes == Codes::e2m1 ? 0.5F : 1.0F; }

// A quad is four columns of a row, each in one byte of a 32-bit word. A panel's codes are an array
// of slots, each with one word for each row. Two quads share a slot for their low four bits. The
// fifth and sixth bits of as many quads as fit are in one slot, ahead of those quads' own.
struct QuadPosition {
  int slot = 0;
  int shift = 0;
  int high_slot = 0;
  int high_shift = 0;
};

constexpr QuadPosition quad_position(int bits, int quad) {
  if (bits == 8) return {.slot = quad};
  if (bits == 4) return {.slot = quad / 2, .shift = 4 * (quad % 2)};
  const int sharing = 8 / (bits - 4);
  const int high_slot = quad / sharing * (1 + (sharing / 2));
  return {.slot = high_slot + 1 + (quad % sharing / 2),
          .shift = 4 * (quad % 2),
          .high_slot = high_slot,
          .high_shift = quad % sharing * (bits - 4)};
}

constexpr std::uint32_t in_each_byte(std::uint32_t value) { return value * 0x01010101U; }

// `e8m0` is a power of two. Its smallest, which is no normal float32, reads as 0.
enum class ScaleType : std::uint8_t { float32, float16, bfloat16, e4m3, e8m0, int8 };

constexpr int size_of(ScaleType type) {
  if (type == ScaleType::float32) return 4;
  return type == ScaleType::float16 || type == ScaleType::bfloat16 ? 2 : 1;
}

// Corrects the exponent bias once FP8's bits are shifted into a float32.
constexpr float kE4m3Factor = 0x1p120F;

// FP8's NaN gets no special handling.
inline float from_e4m3(std::uint8_t bits) {
  return std::bit_cast<float>(((bits & 0x80U) << 24) | ((bits & 0x7fU) << 20)) * kE4m3Factor;
}

inline float load_scale(const std::byte* from, ScaleType type) {
  switch (type) {
    case ScaleType::float32: return load_float(from, FloatType::float32);
    case ScaleType::float16: return load_float(from, FloatType::float16);
    case ScaleType::bfloat16: return load_float(from, FloatType::bfloat16);
    case ScaleType::e4m3: return from_e4m3(load<std::uint8_t>(from));
    case ScaleType::e8m0: return std::bit_cast<float>(std::to_integer<std::uint32_t>(*from) << 23);
    case ScaleType::int8: break;
  }
  return load<std::int8_t>(from);
}

// A type of one byte must hold the value exactly.
inline void store_scale(std::byte* to, ScaleType type, float value) {
  const auto bits = [](float x) { return std::bit_cast<std::uint32_t>(x); };
  switch (type) {
    case ScaleType::float32: return store_float(to, FloatType::float32, value);
    case ScaleType::float16: return store_float(to, FloatType::float16, value);
    case ScaleType::bfloat16: return store_float(to, FloatType::bfloat16, value);
    case ScaleType::e4m3:
      return store<std::uint8_t>(
          to, ((bits(value) >> 24) & 0x80) | ((bits(value / kE4m3Factor) >> 20) & 0x7f));
    case ScaleType::e8m0: return store<std::uint8_t>(to, bits(value) >> 23);
    case ScaleType::int8: return store(to, static_cast<std::int8_t>(value));
  }
}

}  // namespace native
