// Turns a checkpoint's matrix into panels.
#pragma once

#include <cstddef>

#include "matrix.h"
#include "thread_pool.h"

namespace native {

// `source` is `[rows, columns]` of `source_type`, and `data` is `layout.bytes()` of zeros.
// It is rounded if the layout has codes, which must be symmetric uint4 or uint8.
void pack_matrix(ThreadPool& pool, const std::byte* source, FloatType source_type,
                 const Layout& layout, std::byte* data);

// The same for rows that are stored quantized. Nothing is rounded.
void pack_quantized(ThreadPool& pool, const QuantizedRows& source, const Layout& layout,
                    std::byte* data);

}  // namespace native
