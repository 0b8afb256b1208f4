#include "experts.h"

#include <cmath>

#include "linear.h"

namespace native {
namespace {

struct Choice {
  int expert = 0;
  float weight = 0;
  // Among the tokens that chose this expert.
  int rank = 0;
};

// Of equal logits the first wins. With NaN the choices are still distinct, and their weights NaN.
void route(const Experts& experts, const float* logits, std::span<Choice> choices) {
  int chosen = 0;
  for (int expert = 0; expert < experts.count; ++expert) {
    int place = chosen;
    for (; place > 0 && logits[expert] > logits[choices[place - 1].expert]; --place) {
      if (place < experts.top_k) choices[place] = choices[place - 1];
    }
    if (place < experts.top_k) choices[place].expert = expert;
    chosen = std::min(chosen + 1, experts.top_k);
  }
  const auto weight_of = [&](int expert) {
    return std::exp(logits[expert] - logits[choices[0].expert]);
  };
  float total = 0;
  for (int i = 0; i < (experts.renormalize ? experts.top_k : experts.count); ++i) {
    total += weight_of(experts.renormalize ? choices[i].expert : i);
  }
  for (Choice& choice : choices) choice.weight = weight_of(choice.expert) / total;
}

// One product for each expert, over the tokens that chose it.
std::vector<Product> products_of(const Backend& backend, const Matrix& first,
                                 std::span<const int> tokens_of_expert, int choices,
                                 Scratch& inputs, Rows out) {
  Product next{.matrix = first, .input = backend.input_for(first.layout), .out = out};
  next.input.data = inputs.reserve<std::byte>(choices * next.input.token_bytes());
  std::vector<Product> products;
  for (const int tokens : tokens_of_expert) {
    next.input.tokens = tokens;
    products.push_back(next);
    next.matrix.data += first.layout.bytes();
    next.input.data += tokens * next.input.token_bytes();
    next.out.data = next.out[tokens];
  }
  return products;
}

}  // namespace

void mix_experts(Backend& backend, const Experts& experts, int tokens, Rows x, Rows router_logits,
                 Rows out, ExpertScratch& scratch) {
  const Kernels& kernels = backend.kernels;
  const int count = tokens * experts.top_k;
  const int width = experts.down.layout.rows;
  const int inner = experts.down.layout.columns;

  std::vector<Choice> choices(count);
  const auto choices_of = [&](int token) {
    return std::span(choices).subspan(token * experts.top_k, experts.top_k);
  };
  backend.for_each_row(tokens,
                       [&](int token) { route(experts, router_logits[token], choices_of(token)); });
  std::vector<int> tokens_of_expert(experts.count);
  for (Choice& choice : choices) choice.rank = tokens_of_expert[choice.expert]++;

  // Each product's input is packed before it runs, so the second may overwrite the first's output.
  const std::size_t stride = row_stride(std::max(2 * inner, width));
  const Rows results{.data = scratch.output.reserve<float>(count * stride),
                     .stride = static_cast<std::ptrdiff_t>(stride)};
  const auto multiply_by = [&](const Matrix& matrix, auto input_of) {
    auto products = products_of(backend, matrix, tokens_of_expert, count, scratch.input, results);
    backend.for_each_row(count, [&](int index) {
      const auto [expert, weight, rank] = choices[index];
      const Product& product = products[expert];
      kernels.pack_input(input_of(index, product.out[rank]), matrix.layout, product.input, rank);
    });
    multiply(backend, products);
    return products;
  };

  multiply_by(experts.gate_up, [&](int index, float* /*row*/) { return x[index / experts.top_k]; });
  const std::vector<Product> downs = multiply_by(experts.down, [&](int /*index*/, float* row) {
    kernels.activate(experts.activation, row, row + inner, inner, row);
    return row;
  });
  backend.for_each_row(tokens, [&](int token) {
    std::fill_n(out[token], width, 0.0F);
    for (const auto [expert, weight, rank] : choices_of(token)) {
      kernels.add_scaled(out[token], downs[expert].out[rank], weight, width, out[token]);
    }
  });
}

}  // namespace native
