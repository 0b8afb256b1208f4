#include "linear.h"

namespace native {
namespace {

// The activations that a thread multiplies by one panel after another. They should stay in its L2
// cache.
constexpr std::size_t kBlockBytes = 384 << 10;
// With fewer tokens than this, reading the weights again would cost more than the cache saves.
constexpr int kMinBlockTokens = 96;

int block_tokens(const PackedInput& input) {
  const int max_tokens =
      std::max(kMinBlockTokens, static_cast<int>(kBlockBytes / input.token_bytes()));
  return round_up(ceil_div(input.tokens, ceil_div(input.tokens, max_tokens)), input.tile_tokens);
}

// Some tokens of a product. It has a task for each panel.
struct Block {
  Product product;
  int first_task;
};

}  // namespace

void multiply(Backend& backend, std::span<const Product> products) {
  std::vector<Block> blocks;
  int tasks = 0;
  std::size_t scratch = 0;
  for (const Product& whole : products) {
    if (whole.matrix.layout.rows == 0) continue;
    scratch = std::max(scratch, scratch_floats(whole.matrix.layout, whole.input));
    const int tokens = whole.input.tokens;
    for (int first = 0; first < tokens; first += blocks.back().product.input.tokens) {
      Product part = whole;
      part.input = whole.input.slice(first, std::min(tokens, first + block_tokens(whole.input)));
      part.out.data = whole.out[first];
      blocks.push_back({.product = part, .first_task = tasks});
      tasks += whole.matrix.layout.panels();
    }
  }

  backend.reserve_scratch(scratch);
  backend.pool.run(tasks, [&](int task, int thread) {
    const auto& [part, first_task] =
        *std::prev(std::ranges::upper_bound(blocks, task, {}, &Block::first_task));
    backend.kernels.multiply_panel(part.matrix, task - first_task, part.input, part.bias, part.out,
                                   backend.scratch[thread].as<float>());
  });
}

}  // namespace native
