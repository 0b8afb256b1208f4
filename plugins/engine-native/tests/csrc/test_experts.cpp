// Products with a stack of matrices: experts, and the heads of latent attention.
#include <cmath>

#include "program.h"
#include "testing.h"

namespace native::testing {
namespace {

constexpr int kMatrices = 6;
constexpr int kUnchosen = 2;
constexpr int kWidth = 45;
constexpr int kInner = 19;
constexpr int kTokens = 29;

struct Stacked {
  Stacked(Backend& backend, int rows, int columns, bool unchosen_is_nan)
      : layout{.rows = rows, .columns = columns, .panel_rows = backend.kernels.panel_rows} {
    for (int i = 0; i < kMatrices; ++i) matrices.push_back(random_rows(rows, columns, 0.2F));
    // Multiplying by it would give NaN, even with a weight of zero.
    if (unchosen_is_nan) std::ranges::fill(matrices[kUnchosen], Row(columns, NAN));
    std::vector<Row> all;
    all.reserve(matrices.size());
    for (const auto& matrix : matrices) all.push_back(flattened(matrix));
    data = packed(backend, flattened(all), layout);
  }

  Stack stack() const {
    Stack all;
    for (std::size_t start = 0; start < data.size(); start += layout.bytes()) {
      all.push_back({.parts = {{.layout = layout, .data = &data[start]}}});
    }
    return all;
  }

  Layout layout;
  std::vector<std::vector<Row>> matrices;
  std::vector<std::byte> data;
};

// A program in which each view has a buffer of its own.
struct Builder {
  Program program;
  int buffers = 0;

  View view(int width, Axis axis = Axis::tokens) {
    program.add_buffer(width, axis);
    return {.buffer = buffers++, .width = width};
  }

  View input(const Row& table) {
    const View rows = view(static_cast<int>(table.size()) / kTokens);
    program.table_rows(rows, Index::token_ids, table);
    return rows;
  }

  void run(int tokens) { program.run(SingleSequence{.ids = arange(tokens)}.batch()); }
  Values row(View of, int token) const { return std::span(program.all_rows(of)[token], of.width); }
};

}  // namespace

void test_experts(const Kernels& kernels) {
  constexpr int kTopK = 3;
  constexpr int kSpoiled = 4;
  Backend backend(kernels, 2, false);
  const Stacked up(backend, kInner, kWidth, true);
  const Stacked down(backend, kWidth, kInner, true);
  const std::vector<Row> x = random_rows(kTokens, kWidth);
  const std::vector<Row> biases = random_rows(kMatrices, kInner);
  // From no expert to kTopK of them.
  std::vector<Row> weights(kTokens, Row(kMatrices));
  for (int token = 0; token < kTokens; ++token) {
    for (int i = 0; i <= token % kTopK; ++i) weights[token][random_below(kMatrices)] = 0.3F + i;
    weights[token][kUnchosen] = 0;
  }
  weights[kSpoiled] = {1, 1, 0, 1, NAN, NAN};
  const Row all_x = flattened(x);
  const Row all_biases = flattened(biases);
  const Row all_weights = flattened(weights);

  for (const bool dispatches : {false, true}) {
    Builder built{.program = {backend, 1, kTopK + 1}};
    Program& program = built.program;
    View rows = built.input(all_x);
    const View chosen = built.view(kTopK);
    program.route(chosen, built.input(all_weights));
    if (dispatches) {
      const View tokens = rows;
      rows = built.view(kWidth, Axis::pairs);
      program.dispatch(rows, tokens);
    }
    const View inner = built.view(kInner, Axis::pairs);
    const View results = built.view(kWidth, Axis::pairs);
    const View out = built.view(kWidth);
    program.expert_linear(inner, rows, up.stack(), all_biases.data());
    program.expert_linear(results, inner, down.stack(), nullptr);
    program.combine(out, results, chosen);

    for (const int tokens : {kTokens, 1, 3}) {
      built.run(tokens);
      for (int token = 0; token < tokens; ++token) {
        if (token == kSpoiled) continue;
        Row wanted(kWidth);
        for (int expert = 0; expert < kMatrices; ++expert) {
          if (weights[token][expert] == 0) continue;
          const Row own =
              reference::linear(reference::linear(x[token], up.matrices[expert], biases[expert]),
                                down.matrices[expert]);
          for (int i = 0; i < kWidth; ++i) wanted[i] += weights[token][expert] * own[i];
        }
        expect_near(built.row(out, token), wanted, 2e-5, "experts");
      }
      expect(tokens <= kSpoiled || std::isnan(built.row(out, kSpoiled)[0]), "NaN spoils its token");
    }
  }
}

// The last layer's experts see only the logit rows, of which a part of a batch may have none.
void test_experts_on_logit_rows(const Kernels& kernels) {
  constexpr int kBatch = 1100;
  Backend backend(kernels, 2, false);
  const Stacked experts(backend, kInner, kWidth, false);
  const std::vector<Row> x = random_rows(kTokens, kWidth);
  const Row all_x = flattened(x);
  Row weights(kTokens * kMatrices);
  for (int token = 0; token < kTokens; ++token)
    weights[(token * kMatrices) + (token % kMatrices)] = 1;

  Builder built{.program = {backend, 1, 1}};
  const auto at_logit_rows = [&](View all) {
    const View some = built.view(all.width, Axis::logit_rows);
    built.program.logit_rows(some, all);
    return some;
  };
  const View rows = at_logit_rows(built.input(all_x));
  const View chosen = built.view(1, Axis::logit_rows);
  const View results = built.view(kInner, Axis::pairs);
  const View out = built.view(kInner, Axis::logit_rows);
  built.program.route(chosen, at_logit_rows(built.input(weights)));
  built.program.expert_linear(results, rows, experts.stack(), nullptr);
  built.program.combine(out, results, chosen);

  SingleSequence sequence{.ids = arange(kBatch)};
  for (std::int32_t& id : sequence.ids) id %= kTokens;
  for (const std::int32_t row : {3, kBatch - 1}) {
    Batch batch = sequence.batch();
    batch.logit_rows = {&row, 1};
    built.program.run(batch);
    const int id = row % kTokens;
    expect_near(built.row(out, 0), reference::linear(x[id], experts.matrices[id % kMatrices]), 2e-5,
                "experts on logit rows");
  }
}

void test_head_linear(const Kernels& kernels) {
  Backend backend(kernels, 2, false);
  const Stacked heads(backend, kInner, kWidth, false);
  const Row x = random_row(kTokens * kMatrices * kWidth);
  Builder built{.program = {backend, 1, 0}};
  const View out = built.view(kMatrices * kInner);
  built.program.head_linear(out, built.input(x), heads.stack());
  for (const int tokens : {1, kTokens}) {
    built.run(tokens);
    for (int at = 0; at < tokens * kMatrices; ++at) {
      const int head = at % kMatrices;
      expect_near(built.row(out, at / kMatrices).subspan(head * kInner, kInner),
                  reference::linear(Values(x).subspan(at * kWidth, kWidth), heads.matrices[head]),
                  2e-5, "head_linear");
    }
  }
}

}  // namespace native::testing
