// Scratch memory.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>
#include <new>

namespace native {

// Zeros, aligned to a page. Only the pages that are touched take up memory.
class Scratch {
 public:
  explicit Scratch(std::size_t bytes = 0) : memory_(map(bytes), Unmap{bytes}) {}

  template <class T>
  T* as() const {
    return static_cast<T*>(memory_.get());
  }

  // Grows to at least that size, forgetting what it held.
  template <class T>
  T* reserve(std::size_t count) {
    if (count * sizeof(T) > memory_.get_deleter().bytes) *this = Scratch(count * sizeof(T));
    return as<T>();
  }

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(void* start) const { munmap(start, bytes); }
  };

  static void* map(std::size_t bytes) {
    if (bytes == 0) return nullptr;
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    madvise(start, bytes, MADV_HUGEPAGE);
    return start;
  }

  std::unique_ptr<void, Unmap> memory_;
};

}  // namespace native
