// Prefetches into the L2 cache from within an inner loop.
#pragma once

#include "kernels/vectors.h"

namespace native {
namespace {

// How far ahead a single tile, which is bound by memory, prefetches its weights.
constexpr std::size_t kPrefetchDistance = 4096;

struct Prefetcher {
  std::uintptr_t address;  // Not a pointer, since it may run past the end of a matrix.
  std::uintptr_t stride;   // For each cache line that the loop reads.

  Prefetcher(const std::byte* start, std::size_t offset, int bytes_per_line = 64)
      : address(reinterpret_cast<std::uintptr_t>(start) + offset), stride(bytes_per_line) {}

  template <int kBytesRead>
  NATIVE_INLINE void advance() {
    NATIVE_UNROLL
    for (int line = 0; line < kBytesRead / 64; ++line) {
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(*-int-to-ptr)
      address += stride;
    }
  }
};

}  // namespace
}  // namespace native
