// The floating-point types that weights, scales and the KV cache are stored in.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace native {

enum class FloatType : std::uint8_t { float32, float16, bfloat16 };

constexpr int size_of(FloatType type) { return type == FloatType::float32 ? 4 : 2; }

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }

constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }

// Unaligned access to raw memory.
template <class T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

inline float from_bfloat16(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

// Rounds to nearest even.
inline std::uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return static_cast<std::uint16_t>(value != value ? 0x7fc0 : rounded);
}

inline float from_float16(std::uint16_t bits) {
  const std::uint32_t magnitude = (bits & 0x7fffU) << 13;
  // Multiplying corrects the exponent's bias, of subnormal numbers too.
  const auto finite = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) * 0x1p112F);
  const std::uint32_t widened = magnitude >= (0x7c00U << 13) ? magnitude | 0x7f800000U : finite;
  return std::bit_cast<float>(widened | ((bits & 0x8000U) << 16));
}

// Rounds to nearest even. What is too large becomes infinite.
inline std::uint16_t to_float16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  std::uint32_t narrow = 0;
  if (magnitude >= std::bit_cast<std::uint32_t>(65536.0F)) {
    narrow = value != value ? 0x7e00 : 0x7c00;
  } else if (magnitude < std::bit_cast<std::uint32_t>(0x1p-14F)) {
    // Next to 0.5, a float32's last bit is worth as much as a subnormal float16's.
    narrow = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ff;
  } else {
    narrow = (magnitude - (112U << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  }
  return static_cast<std::uint16_t>(narrow | ((bits >> 16) & 0x8000));
}

inline float load_float(const std::byte* from, FloatType type) {
  if (type == FloatType::float32) return load<float>(from);
  const auto bits = load<std::uint16_t>(from);
  return type == FloatType::float16 ? from_float16(bits) : from_bfloat16(bits);
}

inline void store_float(std::byte* to, FloatType type, float value) {
  if (type == FloatType::float32) {
    store(to, value);
  } else {
    store(to, type == FloatType::float16 ? to_float16(value) : to_bfloat16(value));
  }
}

}  // namespace native
