// Latent attention caches only keys. Its values are their first channels, which are transposed
// into the layout of values once for all the queries that share them.
#pragma once

#include "kernels/tiles.h"

namespace native {
namespace {

template <int kDistance = kLanes / 2>
NATIVE_INLINE void transpose(Floats (&square)[kLanes]) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>{};
  NATIVE_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if ((row & kDistance) != 0) continue;
    const Floats upper = square[row];
    const Floats lower = square[row + kDistance];
    const Ints is_left = (lane_numbers() & kDistance) == 0;
    square[row] = is_left ? upper : swap_lanes<kDistance>(lower, kAll);
    square[row + kDistance] = is_left ? swap_lanes<kDistance>(upper, kAll) : lower;
  }
  if constexpr (kDistance > 1) transpose<kDistance / 2>(square);
}

// The reverse of `load_column`, for both columns of a pair. Their values fit the type exactly.
template <FloatType kType>
NATIVE_INLINE void store_columns(Floats first, Floats second, std::byte* pair, int vector) {
  if constexpr (kType == FloatType::bfloat16) {
    store(pair + (vector * kVectorBytes),
          (std::bit_cast<Words>(first) >> 16) | std::bit_cast<Words>(second));
  } else {
    narrow<kType>(first, pair + float_offset(kType, kPanelRows, vector * kLanes, 0));
    narrow<kType>(second, pair + float_offset(kType, kPanelRows, vector * kLanes, 1));
  }
}

template <FloatType kType>
void keys_to_values_as(const AttentionLayer& layer, const std::byte* keys, std::byte* values) {
  const auto pair_at = [](auto* panels, int columns, int row, int column) {
    const int panel_bytes = kPanelRows * columns * size_of(kType);
    return panels + (row / kPanelRows * panel_bytes) + float_offset(kType, kPanelRows, 0, column);
  };
  const int key_channels = layer.padded_head_size();
  const int value_channels = layer.padded_value_size();
  for (int channel = 0; channel < value_channels; channel += kLanes) {
    for (int token = 0; token < kBlockTokens; token += kLanes) {
      const std::byte* from = pair_at(keys, key_channels, token, channel);
      std::byte* to = pair_at(values, kBlockTokens, channel, token);
      Floats square[kLanes];
      NATIVE_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        square[i] = load_column<kType>(from + float_offset(kType, kPanelRows, 0, i / 2 * 2), i % 2,
                                       token % kPanelRows / kLanes);
      }
      transpose(square);
      NATIVE_UNROLL
      for (int i = 0; i < kLanes; i += 2) {
        store_columns<kType>(square[i], square[i + 1], to + float_offset(kType, kPanelRows, 0, i),
                             channel % kPanelRows / kLanes);
      }
    }
  }
}

void keys_to_values(const AttentionLayer& layer, const std::byte* keys, std::byte* values) {
  with_float_product(layer.cache_type, InputType::float32, [&]<class Product>(Product) {
    keys_to_values_as<Product::weight>(layer, keys, values);
  });
}

}  // namespace
}  // namespace native
