// The inner loops: a tile of tokens times one panel, with all sums in registers.
#pragma once

#include "kernels/input.h"
#include "kernels/prefetcher.h"
#include "kernels/unpack.h"
#include "kernels/vectors.h"

namespace native {
namespace {

template <int kTokens, class Vector = Floats>
using Sums = Vector[kTokens][kPanelVectors];

// The pairs of stored type and input type that can be multiplied.
template <FloatType kWeight, InputType kInput>
struct FloatProduct {
  static constexpr FloatType weight = kWeight;
  static constexpr InputType input = kInput;
  static constexpr int chunk_weight_bytes = kChunk * kPanelRows * size_of(kWeight);
};

template <class Body>
NATIVE_INLINE void with_float_product(FloatType weight, [[maybe_unused]] InputType input,
                                      Body body) {
#ifdef NATIVE_HAS_BFLOAT16_DOT
  if (input == InputType::bfloat16) {
    return body(FloatProduct<FloatType::bfloat16, InputType::bfloat16>{});
  }
#endif
  using enum FloatType;
  switch (weight) {
    case float32: return body(FloatProduct<float32, InputType::float32>{});
    case float16: return body(FloatProduct<float16, InputType::float32>{});
    case bfloat16: return body(FloatProduct<bfloat16, InputType::float32>{});
  }
}

// One vector of the first or second column of a pair.
template <FloatType kType>
NATIVE_INLINE Floats load_column(const std::byte* pair, int column, int vector) {
  if constexpr (kType == FloatType::bfloat16) {
    const auto both = load<Words>(pair + (vector * kVectorBytes));
    return std::bit_cast<Floats>(column == 0 ? both << 16 : both & 0xffff0000U);
  } else {
    return load_floats(pair + float_offset(kType, kPanelRows, vector * kLanes, column), kType);
  }
}

// Adds the products over the first `pairs` pairs of columns of one chunk.
template <class Product, int kTokens>
NATIVE_INLINE void multiply_floats(Sums<kTokens>& sums, const std::byte* weights,
                                   const std::byte* x, int pairs, Prefetcher& prefetcher) {
  constexpr int kPairBytes = Product::chunk_weight_bytes / (kChunk / 2);
  constexpr int kTokenBytes = chunk_bytes(Product::input);
  NATIVE_UNROLL_BY(2)
  for (int pair = 0; pair < pairs; ++pair) {
    prefetcher.advance<kPairBytes>();
    if constexpr (Product::input == InputType::bfloat16) {
      Words w[kPanelVectors];
      NATIVE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        w[v] = load<Words>(weights + (v * kVectorBytes));
      }
      NATIVE_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        [[maybe_unused]] const Words values = splat_word(x + (t * kTokenBytes));
#ifdef NATIVE_HAS_BFLOAT16_DOT
        NATIVE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          sums[t][v] = dot_bfloat16(sums[t][v], w[v], values);
        }
#endif
      }
    } else {
      NATIVE_UNROLL
      for (int column = 0; column < 2; ++column) {
        Floats w[kPanelVectors];
        NATIVE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          w[v] = load_column<Product::weight>(weights, column, v);
        }
        NATIVE_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const Floats value = splat(load<float>(x + (t * kTokenBytes) + (4 * column)));
          NATIVE_UNROLL
          for (int v = 0; v < kPanelVectors; ++v) {
            sums[t][v] = fma(w[v], value, sums[t][v]);
          }
        }
      }
    }
    weights += kPairBytes;
    x += kTokenBytes / (kChunk / 2);
  }
}

// Adds the products of levels over one block of columns.
template <Codes kCodes, int kColumns, int kTokens, bool kBounded>
NATIVE_INLINE void multiply_levels(Sums<kTokens, Ints>& sums, const std::byte* codes,
                                   const Int8Block<kColumns>* x, Prefetcher& prefetcher) {
  if constexpr (kCodes == Codes::uint8 && !kBounded) {
    NATIVE_UNROLL_BY(4)
    for (int column = 0; column < kColumns; column += 4, codes += kSlotBytes) {
      prefetcher.advance<kSlotBytes>();
      Int8Weights w[kPanelVectors];
      NATIVE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        w[v] = Int8Weights::from(load_levels<kCodes>(codes, 0, v));
      }
      NATIVE_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const Words values = splat_word(x[t].levels + column);
        NATIVE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          sums[t][v] = dot_int8(sums[t][v], w[v], values);
        }
      }
    }
  } else {
    constexpr int kQuadDistance = kBounded ? kPairDistance / 4 : 1;
    if constexpr (bits_of(kCodes) > 4 && !kBounded) prefetcher.advance<kSlotBytes>();
    NATIVE_UNROLL
    for (int quad = 0; quad < kColumns / 4; ++quad) {
      if ((quad & kQuadDistance) != 0) continue;
      prefetcher.advance<(kBounded ? 2 : 1) * kSlotBytes>();
      Words first[kPanelVectors];
      Words second[kPanelVectors];
      NATIVE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        first[v] = load_levels<kCodes>(codes, quad, v);
        second[v] = load_levels<kCodes>(codes, quad + kQuadDistance, v);
      }
      NATIVE_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const Words x_first = splat_word(x[t].levels + (4 * quad));
        const Words x_second = splat_word(x[t].levels + (4 * (quad + kQuadDistance)));
        NATIVE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          sums[t][v] = dot_narrow(sums[t][v], first[v], x_first, second[v], x_second);
        }
      }
    }
  }
}

}  // namespace
}  // namespace native
