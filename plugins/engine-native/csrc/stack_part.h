// The n-th part of every FusedMatrix in a stack. Each part may need its input in another type or
// column order, so a stack is multiplied part by part. Most stacks have one part.
#pragma once

#include <vector>

#include "linear.h"

namespace native {

// The tokens of one matrix, among those that are packed in `memory` for the whole stack.
struct TokenRange {
  std::byte* memory = nullptr;
  int first = 0;
  int count = 0;
};

class StackPart {
 public:
  static std::vector<StackPart> of(const Backend& backend, const Stack& stack);

  // The memory that a token needs, whichever matrix it is for.
  std::size_t token_bytes() const { return token_bytes_; }
  const Matrix& part(int matrix) const { return parts_[matrix].matrix; }

  // `token` counts from the range's first.
  void pack(int matrix, const TokenRange& tokens, int token, const float* values) const {
    kernels_->pack_input(values, part(matrix).layout, input(matrix, tokens), token);
  }
  // `bias`, which may be null, and `out` are those of the whole matrix.
  Product product(int matrix, const TokenRange& tokens, const float* bias, Rows out) const;

 private:
  struct Part {
    Matrix matrix;
    PackedInput input_template;
    int first_row;
  };

  PackedInput input(int matrix, const TokenRange& tokens) const {
    PackedInput placed = parts_[matrix].input_template;
    placed.tokens = tokens.count;
    placed.data = tokens.memory + (tokens.first * token_bytes_);
    return placed;
  }

  const Kernels* kernels_ = nullptr;
  std::size_t token_bytes_ = 0;
  std::vector<Part> parts_;
};

}  // namespace native
