// Turns a checkpoint's matrix into panels, rounding it if the layout is one of integers.
#pragma once

#include <cstddef>

#include "matrix.h"
#include "thread_pool.h"

namespace native {

// `source` is `[rows, columns]` of `source_type`, and `data` is `layout.bytes()` of zeros.
void pack_matrix(ThreadPool& pool, const std::byte* source, FloatType source_type,
                 const Layout& layout, std::byte* data);

}  // namespace native
