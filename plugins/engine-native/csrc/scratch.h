// Scratch memory.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>
#include <new>

namespace native {

// Aligned to a page, and not initialized: only the pages that are touched take up memory.
class Scratch {
 public:
  template <class T>
  T* as() const {
    return static_cast<T*>(memory_.get());
  }

  // Grows to at least that size, forgetting what it held.
  template <class T>
  T* reserve(std::size_t count) {
    if (const std::size_t bytes = count * sizeof(T); bytes > bytes_) {
      memory_.reset(::operator new(bytes, kPage));
      bytes_ = bytes;
      madvise(memory_.get(), bytes, MADV_HUGEPAGE);
    }
    return as<T>();
  }

 private:
  static constexpr std::align_val_t kPage{4096};

  struct Free {
    void operator()(void* start) const { ::operator delete(start, kPage); }
  };

  std::unique_ptr<void, Free> memory_;
  std::size_t bytes_ = 0;
};

}  // namespace native
