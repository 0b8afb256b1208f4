#include "stack_part.h"

#include <algorithm>

namespace native {

std::vector<StackPart> StackPart::of(const Backend& backend, const Stack& stack) {
  std::size_t max_parts = 0;
  for (const FusedMatrix& matrix : stack) max_parts = std::max(max_parts, matrix.parts.size());
  // A placeholder where a matrix has fewer parts than another.
  const Matrix empty{.layout = {.panel_rows = backend.kernels.panel_rows}};

  std::vector<StackPart> stack_parts(max_parts);
  for (const FusedMatrix& matrix : stack) {
    int first_row = 0;
    for (std::size_t index = 0; index < max_parts; ++index) {
      const Matrix& part = index < matrix.parts.size() ? matrix.parts[index] : empty;
      PackedInput input_template = backend.input_for(part.layout);
      input_template.order = part.input_order();
      StackPart& stack_part = stack_parts[index];
      stack_part.kernels_ = &backend.kernels;
      stack_part.token_bytes_ = std::max(stack_part.token_bytes_, input_template.token_bytes());
      stack_part.parts_.push_back(
          {.matrix = part, .input_template = input_template, .first_row = first_row});
      first_row += part.layout.rows;
    }
  }
  return stack_parts;
}

Product StackPart::product(int matrix, const TokenRange& tokens, const float* bias,
                           Rows out) const {
  const int first_row = parts_[matrix].first_row;
  return {.matrix = part(matrix),
          .input = input(matrix, tokens),
          .bias = bias != nullptr ? bias + first_row : nullptr,
          .out = {.data = out.data + first_row, .stride = out.stride}};
}

}  // namespace native
