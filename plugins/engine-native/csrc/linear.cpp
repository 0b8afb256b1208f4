#include "linear.h"

namespace native {
namespace {

// The activations that a thread runs past panel after panel. They should stay in its L2 cache.
constexpr std::size_t kBlockBytes = 384 << 10;
// With fewer tokens than this, reading the weights again would cost more than the cache saves.
constexpr int kLeastBlockTokens = 96;

int block_tokens(const PackedInput& input) {
  const int most = std::max(kLeastBlockTokens, static_cast<int>(kBlockBytes / input.token_bytes()));
  return round_up(ceil_div(input.tokens, ceil_div(input.tokens, most)), input.tile_tokens);
}

}  // namespace

void multiply(Backend& backend, std::span<const Product> products) {
  std::vector<Product> blocks;
  for (const Product& whole : products) {
    const int tokens = whole.input.tokens;
    for (int first = 0; first < tokens; first += blocks.back().input.tokens) {
      Product& block = blocks.emplace_back(whole);
      block.input = whole.input.slice(first, std::min(tokens, first + block_tokens(whole.input)));
      block.out.data = whole.out[first];
    }
  }
  if (blocks.empty()) return;

  const Layout& layout = blocks[0].matrix.layout;
  if (layout.integer_bits != 0 && blocks[0].input.type != InputType::int8) {
    backend.reserve_scratch(static_cast<std::size_t>(layout.padded_columns()) * layout.panel_rows);
  }
  const int panels = layout.panels();
  backend.pool.run(static_cast<int>(blocks.size()) * panels, [&](int task, int thread) {
    const Product& block = blocks[task / panels];
    backend.kernels.multiply_panel(block.matrix, task % panels, block.input, block.bias, block.out,
                                   backend.scratch[thread].as<float>());
  });
}

}  // namespace native
