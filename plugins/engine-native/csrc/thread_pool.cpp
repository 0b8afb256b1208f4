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

// Longer than the gaps between the loops of a step, and too short to matter to an idle server.
constexpr auto kSpinTime = std::chrono::microseconds(200);
constexpr int kSpinsBetweenClockReads = 32;
// No more than an L2 cache holds.
constexpr std::size_t kReadAheadBytes = 384 << 10;

void relax() {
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

template <class Condition>
void ThreadPool::Waiters::wait_until(const Condition& holds) {
  if (holds()) return;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < kSpinsBetweenClockReads; ++spin) {
      relax();
      if (holds()) return;
    }
  } while (std::chrono::steady_clock::now() < deadline);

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
      threads_.emplace_back([this, thread] { serve(thread); });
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
  std::span<const std::byte> unused;
  work(0, unused);
  while (unfinished_ != 0) caller_.wait_until([&] { return unfinished_ == 0; });
}

void ThreadPool::serve(int thread) {
  pthread_setname_np(pthread_self(), "engine-native");
  const auto has_work = [&] {
    const Range own = shares_[thread].tasks;
    return own.next < own.end || stopping_;
  };
  std::span<const std::byte> upcoming;
  const std::byte* fetching = nullptr;
  std::size_t next = 0;
  while (!stopping_) {
    const std::size_t start = upcoming.size() / size() * thread;
    if (std::exchange(fetching, upcoming.data()) != upcoming.data()) next = start;
    const std::size_t end = std::min(upcoming.size(), start + kReadAheadBytes);
    for (; next < end && !has_work(); next += 64) __builtin_prefetch(&upcoming[next], 0, 2);
    idle_.wait_until(has_work);
    work(thread, upcoming);
  }
}

void ThreadPool::work(int thread, std::span<const std::byte>& upcoming) {
  int finished = 0;
  for (int distance = 0; distance < size(); ++distance) {
    Share& share = shares_[(thread + distance) % size()];
    Range range = share.tasks;
    while (range.next < range.end) {
      Range rest = range;
      const int index = distance == 0 ? rest.next++ : --rest.end;
      if (!share.tasks.compare_exchange_weak(range, rest)) continue;
      // Only now is `call` sure to be this loop's: it cannot end while the task is unfinished.
      upcoming = share.upcoming;
      share.call(share.context, index, thread);
      ++finished;
      range = share.tasks;
    }
  }
  if (finished != 0 && unfinished_.fetch_sub(finished) == finished) caller_.wake();
}

}  // namespace native
