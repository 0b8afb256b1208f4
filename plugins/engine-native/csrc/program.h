// A model's step, as a list of stages that is built once and replayed for each batch.
//
// Operations that work row by row are fused: a thread takes a token through all that follow each
// other, up to packing it for the next matrix, while the row is in its cache. A batch runs in
// micro-batches of a few hundred tokens, so memory does not grow with the batch, and buffers stay
// in the caches.
#pragma once

#include <functional>
#include <limits>
#include <vector>

#include "attention.h"
#include "backend.h"
#include "lora.h"
#include "micro_batch.h"
#include "recurrent.h"
#include "routing.h"
#include "stack_part.h"

namespace native {

// What a buffer has a row for. A pair is a token with one of its experts.
enum class Axis : std::uint8_t { tokens, logit_rows, pairs };

enum class Index : std::uint8_t { token_ids, positions, rope_positions };

inline Indices indices_of(Index index, const Batch& batch) {
  if (index == Index::token_ids) return batch.token_ids;
  return index == Index::positions ? batch.positions : batch.rope_positions;
}

// Some columns of a buffer.
struct View {
  int buffer = 0;
  int offset = 0;
  int width = 0;
};

// How the second operand of `binary` lines up with the first, which is taken in runs of columns.
struct Broadcast {
  int run = 0;
  // From the operand's values for one run to those for the next.
  int stride = 0;
  // Whether it has one value for a whole run.
  bool repeats = false;
};

// The operations are those of `engine.contract`, and are defined in the folder `operations`. Each
// writes to `out`: a buffer of its own or, for a norm or an elementwise operation, its first input.
// Weights and LoRA targets stay the caller's, and must outlive the program.
class Program {
 public:
  // `max_top_k` is the most experts that a token chooses in a layer: 0 if the model has none.
  // `max_span` is the longest bidirectional span, whose tokens must share a micro-batch.
  Program(Backend& backend, int max_logit_rows, int max_top_k, int max_span = 0);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  // Buffers are numbered in the order in which they are added. So are layers and states.
  void add_buffer(int width, Axis axis);
  void add_layer(const AttentionLayer& layer, int cache_group);
  void add_state(const StateLayer& layer);

  void embedding(View out, Index index, const FusedMatrix& matrix);
  void table_rows(View out, Index index, std::span<const float> table);
  void input_embeddings(View out);
  void logit_rows(View out, View x);
  // Normalizes each run of `weight.size()` columns.
  void rms_norm(View out, View x, std::span<const float> weight, float eps);
  void layer_norm(View out, View x, const float* weight, const float* bias, float eps);
  void rope(View out, View x, View cos, View sin, int head_size);
  void activation(View out, View x, Activation kind);
  void gated_activation(View out, View x, Activation kind);
  void add(View out, View a, View b);
  void scale(View out, View x, float factor);
  void softcap(View out, View x, float cap);

  // Those with a `run` work on each run of that many columns of `x`, such as a head.
  void narrow(View out, View x, int run, int start);
  void concat(View out, View a, View b, int runs);
  void unary(View out, View x, Unary kind);
  void binary(View out, View a, View b, Binary kind, Broadcast broadcast);
  void binary_constant(View out, View a, const float* b, Binary kind, Broadcast broadcast);
  void binary_number(View out, View a, float b, Binary kind);
  void sum(View out, View x, int run);
  void softmax(View out, View x, int run);
  void top_k_mask(View out, View x, int run, int k);

  void linear(View out, View x, const FusedMatrix& matrix, const float* bias);
  void add_lora(View out, View y, View x, const LoraTarget& target);
  void head_linear(View out, View x, const Stack& matrices);
  // Chooses each token's experts, and gives their weights. The next three use the last `route`.
  void route(View out, View weights);
  void dispatch(View out, View x);
  // `x` has a row for each pair, or else for each token, which saves the copy that `dispatch`
  // makes.
  void expert_linear(View out, View x, const Stack& matrices, const float* biases);
  void combine(View out, View x, View chosen_weights);

  // `sinks` may be null.
  void attention(View out, View q, View k, View v, const float* sinks, int layer);
  void causal_conv(View out, View x, const float* weight, const float* bias, int state);
  void recurrence(View out, View q, View k, View v, View log_decay, View rate, int state);

  void set_cache(int layer, std::span<std::byte> memory);
  void set_slots(int state, std::span<float> memory);

  // Throws std::invalid_argument for a batch that would reach outside a table or the cache.
  void run(const Batch& batch);
  // For a view of logit rows: those of the whole last batch, not of one micro-batch.
  Rows all_rows(View view) const;

 private:
  using RowOperation = std::function<void(const MicroBatch&, int row)>;

  static constexpr std::size_t kNoLimit = std::numeric_limits<std::int32_t>::max();

  struct State {
    StateLayer layer;
    std::span<float> slots;
  };

  struct Buffer {
    Axis axis;
    int stride;
    Scratch memory;
  };

  // Row operations, and then one that needs all their rows.
  struct Stage {
    Axis axis = Axis::tokens;
    // For pairs, the rows that were routed. Otherwise `axis`.
    Axis origin = Axis::tokens;
    std::vector<RowOperation> row_operations;
    std::function<void(const MicroBatch&)> batch_operation;
  };

  int count_of(Axis axis, const MicroBatch& ubatch) const;
  // In one micro-batch.
  std::size_t max_rows(Axis axis) const;
  Stage& open_stage(Axis axis);
  void for_each_row(View view, RowOperation operation);
  Rows rows(View view, const MicroBatch& ubatch) const;
  Axis axis_of(View view) const { return buffers_.at(view.buffer).axis; }
  void limit_index(Index index, std::size_t rows);
  // Memory for the left factor of a product with that many rows. All products share it.
  void reserve_input(const StackPart& stack_part, std::size_t rows);
  TokenRange packed_rows(int first, int count) const;
  void check(const Batch& batch) const;
  static void check_attention_ends(const Batch& batch);
  void check_input_embeddings(const Batch& batch) const;
  void check_blocks(const Batch& batch) const;
  void check_slots(const Batch& batch) const;

  Backend& backend_;
  const Kernels& kernels_;
  int max_logit_rows_;
  int max_top_k_;
  int ubatch_tokens_;
  int max_ubatch_tokens_;
  Routing routing_;
  // While the program is built: the rows of the last `route`.
  Axis routed_axis_ = Axis::tokens;
  // In the order of use, for prefetching.
  std::vector<Matrix> matrices_;
  std::vector<Buffer> buffers_;
  std::vector<Stage> stages_;
  std::vector<PagedLayer> layers_;
  std::vector<State> states_;
  std::size_t index_limits_[3] = {kNoLimit, kNoLimit, kNoLimit};
  std::size_t lora_slots_ = kNoLimit;
  int input_size_ = 0;
  Scratch packed_input_;
  Scratch lora_shrunk_;
  Scratch attention_partials_;
};

}  // namespace native
