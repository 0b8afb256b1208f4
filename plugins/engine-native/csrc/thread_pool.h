// A work-stealing pool that runs one parallel loop at a time.
//
// A loop ends when its tasks are done, not when every thread has arrived. So a thread that is
// asleep, or has lost its core to another process, delays nothing: the others steal its tasks.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <thread>
#include <vector>

namespace native {

class ThreadPool {
 public:
  // The caller of `run` counts as thread 0.
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int size() const { return static_cast<int>(shares_.size()); }

  // Calls `task(index, thread)` for each index below `count`. Each thread starts on a contiguous
  // share, so it can prefetch for its next task. One caller at a time; tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    run(count, &task, [](const void* context, int index, int thread) {
      (*static_cast<const Task*>(context))(index, thread);
    });
  }

  // Names memory that the loop after the next will read. A thread with nothing to do fetches the
  // start of its share, so that memory is not left idle between two loops.
  void read_ahead(std::span<const std::byte> memory) { upcoming_ = memory; }

 private:
  using Call = void (*)(const void* context, int index, int thread);
  static constexpr int kCacheLine = 128;  // Neighbouring lines of 64 bytes are fetched in pairs.

  struct alignas(8) Range {
    std::int32_t next;
    std::int32_t end;
  };

  // The tasks that a thread has yet to start. It takes from the front, and others from the back.
  struct alignas(kCacheLine) Share {
    std::atomic<Range> tasks;
    Call call = nullptr;
    const void* context = nullptr;
    std::span<const std::byte> upcoming;
  };

  // Lets a thread wait for a condition: first spinning, and then asleep until `wake`.
  class alignas(kCacheLine) Waiters {
   public:
    template <class Condition>
    void wait_until(const Condition& holds);
    void wake();

   private:
    std::atomic<int> sleeping_ = 0;
    std::atomic<int> wakeups_ = 0;
  };

  class ReadAhead;

  void run(int count, const void* context, Call call);
  void worker_loop(int thread);
  void work(int thread, ReadAhead& read_ahead);
  void stop();

  std::vector<Share> shares_;
  std::span<const std::byte> upcoming_;
  alignas(kCacheLine) std::atomic<int> unfinished_ = 0;
  alignas(kCacheLine) std::atomic<bool> stopping_ = false;
  Waiters idle_;
  Waiters caller_;
  std::vector<std::thread> threads_;
};

}  // namespace native
