// LoRA's shrink and expand products. Packing their input would cost more than it saves, so they
// read it in place.
#pragma once

#include "kernels/tiles.h"

namespace native {
namespace {

template <FloatType kType, int kTokens>
__attribute__((noinline)) void lora_tile(const LoraPanels& matrix, int first_panel, int end_panel,
                                         const int* rows, Rows x, Rows out) {
  constexpr int kPairBytes = 2 * kPanelRows * size_of(kType);
  const float* from[kTokens];
  NATIVE_UNROLL
  for (int t = 0; t < kTokens; ++t) from[t] = x[rows[t]];
  const std::ptrdiff_t columns = matrix.columns;
  const std::byte* pair = matrix.panel(first_panel);
  Prefetcher prefetcher(pair, kPrefetchDistance);

  for (int row = first_panel * kPanelRows; row < end_panel * kPanelRows; row += kPanelRows) {
    Sums<kTokens> sums = {};
    const auto add_column = [&](std::ptrdiff_t first, int second) __attribute__((always_inline)) {
      Floats w[kPanelVectors];
      NATIVE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) w[v] = load_column<kType>(pair, second, v);
      NATIVE_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const Floats value = splat(from[t][first + second]);
        NATIVE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) sums[t][v] = fma(w[v], value, sums[t][v]);
      }
    };
    for (std::ptrdiff_t column = 0; column + 1 < columns; column += 2, pair += kPairBytes) {
      prefetcher.advance<kPairBytes>();
      add_column(column, 0);
      add_column(column, 1);
    }
    if (columns % 2 != 0) {
      add_column(columns - 1, 0);
      pair += kPairBytes;
    }

    const int left = matrix.rows - row;
    NATIVE_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      float* to = out[rows[t]] + row;
      NATIVE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        VectorSlice{.first = v * kLanes, .count = left - (v * kLanes)}.add(to, sums[t][v]);
      }
    }
  }
}

void add_lora_product(const LoraPanels& matrix, int first_panel, int end_panel,
                      std::span<const int> rows, Rows x, Rows out) {
  const int count = static_cast<int>(rows.size());
  with_float_product(matrix.type, InputType::float32, [&]<class Product>(Product) {
    for (int first = 0; first < count; first += kFloatTile) {
      with_constant<kFloatTile>(std::min(kFloatTile, count - first), [&](auto tokens) {
        lora_tile<Product::weight, tokens>(matrix, first_panel, end_panel, &rows[first], x, out);
      });
    }
  });
}

}  // namespace
}  // namespace native
