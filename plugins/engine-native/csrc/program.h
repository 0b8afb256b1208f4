// A model's step, as a list of stages that is built once and replayed for each batch.
//
// Operations that work row by row are fused: a thread takes a token through all that follow each
// other, up to packing it for the next matrix, while the row is in its cache. A batch runs a few
// hundred tokens at a time, so memory does not grow with the batch, and buffers stay in the caches.
#pragma once

#include <functional>
#include <limits>
#include <vector>

#include "attention.h"
#include "backend.h"
#include "experts.h"
#include "step.h"

namespace native {

// What a buffer has a row for.
enum class Axis : std::uint8_t { tokens, logit_rows };

enum class Index : std::uint8_t { token_ids, positions };

// Some columns of a buffer.
struct View {
  int buffer = 0;
  int offset = 0;
  int width = 0;
};

// The operations are those of `engine.contract.Ops`. Each writes to `out`: a buffer of its own or,
// for a norm or an elementwise operation, its first input. Weights stay the caller's, and must
// outlive the program.
class Program {
 public:
  Program(Backend& backend, int max_logit_rows);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  // Buffers are numbered in the order in which they are added. So are attention layers.
  void add_buffer(int width, Axis axis);
  void add_layer(const AttentionLayer& layer);

  void embedding(View out, Index index, const Matrix& matrix);
  void table_rows(View out, Index index, std::span<const float> table);
  void logit_rows(View out, View x);
  void linear(View out, View x, const Matrix& matrix, const float* bias);
  // Of each run of `weight.size()` columns.
  void rms_norm(View out, View x, std::span<const float> weight, float eps);
  void layer_norm(View out, View x, const float* weight, const float* bias, float eps);
  void rope(View out, View x, View cos, View sin, int head_size);
  void activation(View out, View x, Activation kind);
  void gated_activation(View out, View x, Activation kind);
  void add(View out, View a, View b);
  void scale(View out, View x, float factor);
  void softcap(View out, View x, float cap);
  void attention(View out, View q, View k, View v, int layer);
  void experts(View out, View x, View router_logits, const Experts& experts);

  void set_cache(int layer, std::span<std::byte> memory);

  // Throws std::invalid_argument for a batch that would reach outside a table or the cache.
  void run(const Batch& batch);
  // Of a view of logit rows, these are the whole of the last batch's.
  Rows all_rows(View view) const;

 private:
  using RowOperation = std::function<void(const Step&, int row)>;

  struct Buffer {
    Axis axis;
    int stride;
    Scratch memory;
  };

  // Row operations, and then one that needs all their rows.
  struct Stage {
    Axis axis = Axis::tokens;
    std::vector<RowOperation> row_operations;
    std::function<void(const Step&, int rows)> last;
  };

  Stage& open_stage(Axis axis);
  void for_each_row(View view, RowOperation operation);
  Rows rows(View view, const Step& step) const;
  Axis axis_of(View view) const { return buffers_.at(view.buffer).axis; }
  void limit_index(Index index, std::size_t rows);
  void check(const Batch& batch) const;

  Backend& backend_;
  const Kernels& kernels_;
  int max_logit_rows_;
  int step_tokens_;
  // In the order in which they are read.
  std::vector<Matrix> matrices_;
  std::vector<Buffer> buffers_;
  std::vector<Stage> stages_;
  std::vector<PagedLayer> layers_;
  std::vector<std::size_t> blocks_of_layer_;
  std::size_t index_limits_[2] = {std::numeric_limits<std::int32_t>::max(),
                                  std::numeric_limits<std::int32_t>::max()};
  Scratch packed_input_;
  Scratch attention_partials_;
  ExpertScratch expert_scratch_;
};

}  // namespace native
