#include <atomic>
#include <chrono>
#include <numeric>
#include <thread>
#include <utility>

#include "program.h"
#include "testing.h"

namespace native::testing {

// Two sequences, with more tokens than run at a time, and logit rows in each micro-batch.
void test_program(const Kernels& kernels) {
  constexpr int kVocabulary = 21;
  constexpr int kWidth = 10;
  constexpr int kTokens = 601;
  constexpr int kBlocks = 20;
  Backend backend(kernels, 3, false);
  const Layout layout{.rows = kVocabulary, .columns = kWidth, .panel_rows = kernels.panel_rows};
  const std::vector<Row> table = random_rows(kVocabulary, kWidth);
  const std::vector<std::byte> data = packed(backend, flattened(table), layout);
  const FusedMatrix matrix{.parts = {{.layout = layout, .data = data.data()}}};
  const AttentionLayer layer{.heads = 1, .kv_heads = 1, .head_size = kWidth, .scale = 0.2F};

  Program program(backend, 4, 0);
  program.add_layer(layer, 1);
  program.add_state(ConvLayer{.channels = kWidth, .kernel_size = 2});
  program.add_buffer(kWidth, Axis::tokens);
  program.add_buffer(kWidth, Axis::tokens);
  program.add_buffer(kWidth, Axis::logit_rows);
  program.add_buffer(kVocabulary, Axis::logit_rows);
  program.add_buffer(kWidth, Axis::tokens);
  const View x{.buffer = 0, .width = kWidth};
  const View attended{.buffer = 1, .width = kWidth};
  const View last{.buffer = 2, .width = kWidth};
  const View logits{.buffer = 3, .width = kVocabulary};
  const View delayed{.buffer = 4, .width = kWidth};
  program.embedding(x, Index::token_ids, matrix);
  // It gives each token the one before it, also across micro-batches.
  Row taps(2 * kWidth);
  std::fill_n(taps.begin(), kWidth, 1.0F);
  program.causal_conv(delayed, x, taps.data(), nullptr, 0);
  program.attention(attended, x, x, delayed, nullptr, 0);
  program.logit_rows(last, attended);
  program.linear(logits, last, matrix, nullptr);
  std::vector<std::byte> cache(kBlocks * layer.block_bytes());
  program.set_cache(0, cache);
  Row slots(3 * kWidth, NAN);
  program.set_slots(0, slots);

  std::vector<std::int32_t> ids(kTokens);
  for (std::int32_t& id : ids) id = random_below(kVocabulary);
  std::vector<std::int32_t> rows{5, 299, 300, 600};
  std::vector<std::int32_t> query_start{0, 300, kTokens};
  std::vector<std::int32_t> past{0, 0};
  std::vector<std::int32_t> blocks(kBlocks);
  std::iota(blocks.begin(), blocks.end(), 0);
  const std::vector<std::int32_t> other_group(2 * kBlocks, 99);
  std::vector<std::int32_t> read_slots{0, 0};
  std::vector<std::int32_t> write_slots{2, 1};
  const Batch batch{.token_ids = ids,
                    .positions = ids,
                    .rope_positions = ids,
                    .logit_rows = rows,
                    .query_start = query_start,
                    .past_lens = past,
                    .block_tables = {other_group, blocks},
                    .read_slots = read_slots,
                    .write_slots = write_slots};
  program.run(batch);
  for (int i = 0; i < 4; ++i) {
    std::vector<Row> seen;
    for (int at = query_start[i / 2]; at <= rows[i]; ++at) seen.push_back(table[ids[at]]);
    std::vector<Row> values = seen;
    values.insert(values.begin(), Row(kWidth));
    const Row mixed =
        reference::attention(layer, seen.back(), seen, values, static_cast<int>(seen.size()) - 1);
    expect_near({program.all_rows(logits)[i], kVocabulary}, reference::linear(mixed, table), 2e-5,
                "a program");
  }

  for (const auto& [place, wrong] : {std::pair{&ids[9], kVocabulary},
                                     {&ids[9], -1},
                                     {&rows[3], kTokens},
                                     {&rows[1], 5},
                                     {&blocks[3], kBlocks},
                                     {&past[1], 20},
                                     {&read_slots[1], 3},
                                     {&write_slots[1], -1},
                                     {&query_start[1], 0},
                                     {&query_start[2], 600}}) {
    const std::int32_t right = std::exchange(*place, wrong);
    expect_refused([&] { program.run(batch); }, "a batch with " + std::to_string(wrong));
    *place = right;
  }
}

// Input embeddings under bidirectional attention. The second sequence lies across the place where
// a causal batch would be cut, and is longer than a micro-batch.
void test_encoder_program(const Kernels& kernels) {
  constexpr int kWidth = 10;
  constexpr int kSequences = 3;
  constexpr int kBlocks = 10;
  constexpr int kTokens = 420;
  const std::vector<std::int32_t> query_start{0, 100, 400, kTokens};
  Backend backend(kernels, 3, false);
  const AttentionLayer layer{
      .heads = 1, .kv_heads = 1, .head_size = kWidth, .scale = 0.5F, .bidirectional = true};
  Program program(backend, kTokens, 0, 300);
  program.add_layer(layer, 0);
  program.add_buffer(kWidth, Axis::tokens);
  program.add_buffer(kWidth, Axis::tokens);
  program.add_buffer(kWidth, Axis::logit_rows);
  const View x{.buffer = 0, .width = kWidth};
  const View attended{.buffer = 1, .width = kWidth};
  const View result{.buffer = 2, .width = kWidth};
  program.input_embeddings(x);
  program.attention(attended, x, x, x, nullptr, 0);
  program.logit_rows(result, attended);
  std::vector<std::byte> cache(kSequences * kBlocks * layer.block_bytes(), std::byte{0xff});
  program.set_cache(0, cache);

  std::vector<Row> inputs = random_rows(kTokens, kWidth);
  std::vector<std::int32_t> given;
  std::vector<std::int32_t> ends;
  Row embeddings;
  for (int index = 0; index < kSequences; ++index) {
    ends.resize(query_start[index + 1], query_start[index + 1] - query_start[index]);
  }
  for (int token = 0; token < kTokens; ++token) {
    if (token % 5 == 1) {
      inputs[token] = Row(kWidth);
      continue;
    }
    given.push_back(token);
    embeddings.insert(embeddings.end(), inputs[token].begin(), inputs[token].end());
  }
  const std::vector<std::int32_t> all = arange(kTokens);
  const std::vector<std::int32_t> past(kSequences);
  const std::vector<std::int32_t> blocks = arange(kSequences * kBlocks);
  const Batch batch{.token_ids = all,
                    .positions = all,
                    .rope_positions = all,
                    .logit_rows = all,
                    .query_start = query_start,
                    .past_lens = past,
                    .block_tables = {blocks},
                    .read_slots = {},
                    .write_slots = {},
                    .attention_ends = ends,
                    .input_embeddings = embeddings,
                    .embedding_rows = given};
  program.run(batch);
  for (int index = 0; index < kSequences; ++index) {
    const int first = query_start[index];
    const std::vector<Row> own(inputs.begin() + first, inputs.begin() + query_start[index + 1]);
    for (int at = 0; at < ends[first]; at += 3) {
      expect_near({program.all_rows(result)[first + at], kWidth},
                  reference::attention(layer, own[at], own, own, at, -INFINITY, ends[first]), 2e-5,
                  "an encoder's program");
    }
  }

  for (const auto& [place, wrong] : {std::pair{&ends[99], 101},
                                     {&ends[100], 0},
                                     {&ends[101], 200},
                                     {&given[1], 0},
                                     {&given.back(), kTokens}}) {
    const std::int32_t right = std::exchange(*place, wrong);
    expect_refused([&] { program.run(batch); }, "an encoder's batch with " + std::to_string(wrong));
    *place = right;
  }
}

void test_thread_pool(const Kernels& /*kernels*/) {
  ThreadPool pool(5);
  bool once_each = true;
  for (int loop = 0; loop < 400; ++loop) {
    // Long enough for the threads, or the caller, to fall asleep.
    const auto sleep = [&](int every) {
      if (loop % every == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    };
    std::vector<std::atomic<int>> calls(loop % 23);
    pool.run(static_cast<int>(calls.size()), [&](int index, int /*thread*/) {
      if (index == 3) sleep(17);
      ++calls[index];
    });
    once_each = once_each && std::ranges::all_of(calls, [](const auto& n) { return n == 1; });
    sleep(29);
  }
  expect(once_each, "each task runs once");

  // These tasks can end only if all five threads are awake at once.
  std::atomic<int> arrived = 0;
  pool.run(5, [&](int /*index*/, int /*thread*/) {
    for (++arrived; arrived < 5;) std::this_thread::yield();
  });
}

}  // namespace native::testing
