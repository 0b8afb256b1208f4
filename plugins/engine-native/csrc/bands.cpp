#include "bands.h"

#include <algorithm>

namespace native {

std::vector<Band> Band::of(const Backend& backend, const Stack& stack) {
  std::size_t most_parts = 0;
  for (const FusedMatrix& matrix : stack) most_parts = std::max(most_parts, matrix.parts.size());
  // It stands in where a matrix has fewer parts than another.
  const Matrix empty{.layout = {.panel_rows = backend.kernels.panel_rows}};

  std::vector<Band> bands(most_parts);
  for (const FusedMatrix& matrix : stack) {
    int first_row = 0;
    for (std::size_t index = 0; index < most_parts; ++index) {
      const Matrix& part = index < matrix.parts.size() ? matrix.parts[index] : empty;
      PackedInput unplaced = backend.input_for(part.layout);
      unplaced.order = part.input_order();
      Band& band = bands[index];
      band.kernels_ = &backend.kernels;
      band.token_bytes_ = std::max(band.token_bytes_, unplaced.token_bytes());
      band.parts_.push_back({.matrix = part, .unplaced = unplaced, .first_row = first_row});
      first_row += part.layout.rows;
    }
  }
  return bands;
}

Product Band::product(int matrix, const TokenRange& tokens, const float* bias, Rows out) const {
  const int first_row = parts_[matrix].first_row;
  return {.matrix = part(matrix),
          .input = input(matrix, tokens),
          .bias = bias != nullptr ? bias + first_row : nullptr,
          .out = {.data = out.data + first_row, .stride = out.stride}};
}

}  // namespace native
