// The kernels and the threads that everything runs on.
#pragma once

#include <vector>

#include "kernels.h"
#include "scratch.h"
#include "thread_pool.h"

namespace native {

struct Backend {
  Backend(const Kernels& kernels, int threads, bool round_activations)
      : kernels(kernels), round_activations(round_activations), pool(threads), scratch(threads) {}

  const Kernels& kernels;
  // Whether activations may be rounded to the type of the weights, keys or values that they meet.
  bool round_activations;
  // Whether they may be quantized to InputType::int8_bounded, which is coarser and faster.
  bool bound_sums = false;
  ThreadPool pool;
  // One for each thread.
  std::vector<Scratch> scratch;

  PackedInput input_for(const Layout& layout) const {
    PackedInput input = kernels.input_for(layout, round_activations);
    const bool can_bound = kernels.accumulates_in_int16 && layout.codes == Codes::uint8;
    if (bound_sums && can_bound && input.type == InputType::int8) {
      input.type = InputType::int8_bounded;
    }
    return input;
  }

  // Call it before a loop, since a task may not throw.
  void reserve_scratch(std::size_t floats) {
    for (Scratch& own : scratch) own.reserve<float>(floats);
  }

  // Calls `task(row)` for each row. A thread takes a whole tile of them, so that no two write to
  // one cache line of a PackedInput.
  template <class Task>
  void for_each_row(int rows, const Task& task) {
    const int tile = kernels.integer_tile_tokens;
    pool.run(ceil_div(rows, tile), [&](int index, int /*thread*/) {
      for (int row = index * tile; row < std::min(rows, (index + 1) * tile); ++row) task(row);
    });
  }
};

}  // namespace native
