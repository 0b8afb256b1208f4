// Shares matrix products among the threads.
#pragma once

#include <span>

#include "backend.h"

namespace native {

// `out = input @ matrix.T + bias`
struct Product {
  Matrix matrix;
  PackedInput input;
  const float* bias = nullptr;
  Rows out;
};

void multiply(Backend& backend, std::span<const Product> products);

}  // namespace native
