#include <limits>
#include <numeric>

#include "experts.h"
#include "testing.h"

namespace native::testing {
namespace {

constexpr int kExperts = 6;
constexpr int kUnchosen = 2;
constexpr int kWidth = 45;
constexpr int kInner = 19;

Row expected(const Experts& experts, const Row& x, const Row& logits) {
  std::vector<int> order(kExperts);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int expert) { return std::pair{-logits[expert], expert}; });
  double total = 0;
  for (int i = 0; i < (experts.renormalize ? experts.top_k : kExperts); ++i) {
    total += std::exp(logits[order[i]]);
  }
  Row out(kWidth);
  for (const int expert : std::span(order).first(experts.top_k)) {
    const auto weights_of = [&](const Matrix& first) {
      return unpacked(
          {.layout = first.layout, .data = first.data + (expert * first.layout.bytes())});
    };
    const Row both = reference::linear(x, weights_of(experts.gate_up));
    const Row inner = reference::generate(kInner, [&](std::size_t i) {
      return reference::activate(experts.activation, both[i]) * both[kInner + i];
    });
    const Row own = reference::linear(inner, weights_of(experts.down));
    const double share = std::exp(logits[expert]) / total;
    out = reference::generate(kWidth, [&](std::size_t i) { return out[i] + (share * own[i]); });
  }
  return out;
}

}  // namespace

void test_experts(const Kernels& kernels) {
  Backend backend(kernels, 2, false);
  const auto stack = [&](const Layout& layout) {
    std::vector<Row> matrices = random_rows(kExperts, layout.rows * layout.columns, 0.2F);
    // It would spoil the result if it were multiplied, even by a weight of zero.
    std::ranges::fill(matrices[kUnchosen], std::numeric_limits<float>::quiet_NaN());
    return packed(backend, flattened(matrices), layout);
  };
  const Layout up{.rows = 2 * kInner, .columns = kWidth, .panel_rows = kernels.panel_rows};
  const Layout down{.rows = kWidth, .columns = kInner, .panel_rows = kernels.panel_rows};
  const std::vector<std::byte> up_data = stack(up);
  const std::vector<std::byte> down_data = stack(down);
  ExpertScratch scratch;
  for (const auto& [tokens, top_k, renormalize] :
       {std::tuple{1, 1, false}, {3, 2, true}, {29, 5, false}}) {
    const Experts experts{.gate_up = {.layout = up, .data = up_data.data()},
                          .down = {.layout = down, .data = down_data.data()},
                          .count = kExperts,
                          .top_k = top_k,
                          .renormalize = renormalize};
    const std::vector<Row> x = random_rows(tokens, kWidth);
    std::vector<Row> logits = random_rows(tokens, kExperts);
    std::ranges::fill(logits[0], 1.0F);  // A tie.
    std::vector<Row> wanted;
    for (int token = 0; token < tokens; ++token) {
      logits[token][kUnchosen] = -9;
      wanted.push_back(expected(experts, x[token], logits[token]));
    }
    Row all_x = flattened(x);
    Row all_logits = flattened(logits);
    Row out(all_x.size());
    mix_experts(backend, experts, tokens, {.data = all_x.data(), .stride = kWidth},
                {.data = all_logits.data(), .stride = kExperts},
                {.data = out.data(), .stride = kWidth}, scratch);
    expect_near(out, flattened(wanted), 2e-5, "experts");
  }
}

}  // namespace native::testing
