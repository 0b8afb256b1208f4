#include "thread_pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <utility>

namespace native {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the gaps between the loops of a step, and too short to matter to an idle server.
constexpr auto kSpinTime = std::chrono::microseconds(50);
// A thread that shares its core gives it up between tasks. If its time slice ran out in the middle
// of one, all others would wait for it.
constexpr auto kTimeBetweenYields = std::chrono::microseconds(500);
constexpr int kSpinsBetweenClockReads = 32;
// No more than an L2 cache holds.
constexpr std::size_t kReadAheadBytes = 384 << 10;

void cpu_relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Not std::atomic::wait, which first yields: beside a busy process that loses a whole time slice.
void futex(std::atomic<int>& word, int operation, int value) {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

}  // namespace

// Prefetches the start of one thread's share of some memory.
class ThreadPool::ReadAhead {
 public:
  ReadAhead(int thread, int threads) : thread_(thread), threads_(threads) {}

  void set_target(std::span<const std::byte> memory) {
    if (std::exchange(start_, memory.data()) == memory.data()) return;
    const auto share = memory.subspan(memory.size() / threads_ * thread_);
    left_ = share.first(std::min(share.size(), kReadAheadBytes));
  }

  // False once nothing is left.
  bool fetch_line() {
    if (left_.size() < 64) return false;
    __builtin_prefetch(left_.data(), 0, 2);
    left_ = left_.subspan(64);
    return true;
  }

 private:
  int thread_;
  int threads_;
  const std::byte* start_ = nullptr;
  std::span<const std::byte> left_;
};

template <class Condition>
void ThreadPool::Waiters::wait_until(const Condition& holds) {
  if (holds()) return;
  const auto deadline = Clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < kSpinsBetweenClockReads; ++spin) {
      cpu_relax();
      if (holds()) return;
    }
  } while (Clock::now() < deadline);

  ++sleeping_;
  const int seen = wakeups_;
  if (!holds()) futex(wakeups_, FUTEX_WAIT_PRIVATE, seen);
  --sleeping_;
}

void ThreadPool::Waiters::wake() {
  if (sleeping_ == 0) return;
  ++wakeups_;
  futex(wakeups_, FUTEX_WAKE_PRIVATE, INT_MAX);
}

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      threads_.emplace_back([this, thread] { worker_loop(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  idle_.wake();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::run(int count, const void* context, Call call) {
  if (count <= 1 || size() == 1) {
    for (int index = 0; index < count; ++index) call(context, index, 0);
    return;
  }
  unfinished_.store(count, std::memory_order_relaxed);
  const auto boundary = [&](std::int64_t thread) {
    return static_cast<std::int32_t>((thread * count + size() - 1) / size());
  };
  for (int thread = size() - 1; thread >= 0; --thread) {
    Share& share = shares_[thread];
    share.call = call;
    share.context = context;
    share.upcoming = upcoming_;
    share.tasks.store({.next = boundary(thread), .end = boundary(thread + 1)},
                      std::memory_order_release);
  }
  // The shares must be visible before `wake` looks for sleepers.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  idle_.wake();
  ReadAhead unused(0, size());  // The caller is never idle.
  work(0, unused);
  while (unfinished_ != 0) caller_.wait_until([&] { return unfinished_ == 0; });
}

void ThreadPool::worker_loop(int thread) {
  pthread_setname_np(pthread_self(), "engine-native");
  const auto has_work = [&] {
    const Range own = shares_[thread].tasks;
    return own.next < own.end || stopping_;
  };
  ReadAhead read_ahead(thread, size());
  auto yielded = Clock::now();
  while (!stopping_) {
    while (!has_work() && read_ahead.fetch_line()) continue;
    if (Clock::now() - yielded > kTimeBetweenYields) {
      std::this_thread::yield();
      yielded = Clock::now();
    }
    idle_.wait_until(has_work);
    work(thread, read_ahead);
  }
}

void ThreadPool::work(int thread, ReadAhead& read_ahead) {
  int finished = 0;
  for (int distance = 0; distance < size(); ++distance) {
    Share& share = shares_[(thread + distance) % size()];
    Range range = share.tasks;
    while (range.next < range.end) {
      Range rest = range;
      const int index = distance == 0 ? rest.next++ : --rest.end;
      if (!share.tasks.compare_exchange_weak(range, rest)) continue;
      // Only now is `call` sure to be this loop's: it cannot end while the task is unfinished.
      read_ahead.set_target(share.upcoming);
      share.call(share.context, index, thread);
      ++finished;
      range = share.tasks;
    }
  }
  if (finished != 0 && unfinished_.fetch_sub(finished) == finished) caller_.wake();
}

}  // namespace native
