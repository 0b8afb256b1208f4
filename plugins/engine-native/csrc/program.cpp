#include "program.h"

#include <stdexcept>
#include <utility>

#include "linear.h"

namespace native {
namespace {

// Few enough for the buffers to stay in the caches, and enough to pay for reading the weights.
constexpr int kStepTokens = 256;
// An expert sees only a small share of a step's tokens.
constexpr int kStepTokensWithExperts = 1024;
constexpr int kMostStepTokens = std::max(kStepTokens, kStepTokensWithExperts);

int count_of(Axis axis, const Step& step) {
  return static_cast<int>(axis == Axis::tokens ? step.token_ids.size() : step.logit_tokens.size());
}

int index_at(Index index, const Step& step, int token) {
  return (index == Index::token_ids ? step.token_ids : step.positions)[token];
}

void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

bool all_below(Indices values, std::size_t limit) {
  return std::ranges::all_of(
      values, [&](std::int32_t value) { return static_cast<std::uint32_t>(value) < limit; });
}

}  // namespace

Program::Program(Backend& backend, int max_logit_rows)
    : backend_(backend),
      kernels_(backend.kernels),
      max_logit_rows_(max_logit_rows),
      step_tokens_(kStepTokens) {}

void Program::add_buffer(int width, Axis axis) {
  const std::size_t capacity = axis == Axis::tokens ? kMostStepTokens : max_logit_rows_;
  const int stride = row_stride(width);
  buffers_.push_back({.axis = axis, .stride = stride, .memory = {}});
  buffers_.back().memory.reserve<float>(capacity * stride);
}

void Program::add_layer(const AttentionLayer& layer) {
  layers_.push_back({.layer = layer});
  blocks_of_layer_.push_back(0);
}

void Program::embedding(View out, Index index, const Matrix& matrix) {
  limit_index(index, matrix.layout.rows);
  for_each_row(out, [=, this](const Step& step, int row) {
    read_row(matrix, index_at(index, step, row), rows(out, step)[row]);
  });
}

void Program::table_rows(View out, Index index, std::span<const float> table) {
  limit_index(index, table.size() / out.width);
  for_each_row(out, [=, this](const Step& step, int row) {
    const std::size_t source = index_at(index, step, row);
    std::copy_n(&table[source * out.width], out.width, rows(out, step)[row]);
  });
}

void Program::logit_rows(View out, View x) {
  for_each_row(out, [=, this](const Step& step, int row) {
    std::copy_n(rows(x, step)[step.logit_tokens[row]], out.width, rows(out, step)[row]);
  });
}

void Program::linear(View out, View x, const Matrix& matrix, const float* bias) {
  const PackedInput unplaced = backend_.input_for(matrix.layout);
  packed_input_.reserve<std::byte>(kMostStepTokens * unplaced.token_bytes());
  const auto input_for = [=, this, axis = axis_of(x)](const Step& step) {
    PackedInput input = unplaced;
    input.tokens = count_of(axis, step);
    input.data = packed_input_.as<std::byte>();
    return input;
  };
  for_each_row(x, [=, this](const Step& step, int row) {
    kernels_.pack_input(rows(x, step)[row], matrix.layout, input_for(step), row);
  });
  matrices_.push_back(matrix);
  stages_.back().last = [=, this, next = matrices_.size()](const Step& step, int /*rows*/) {
    const Matrix& upcoming = matrices_[next % matrices_.size()];
    backend_.pool.read_ahead({upcoming.data, upcoming.layout.bytes()});
    const Product product{
        .matrix = matrix, .input = input_for(step), .bias = bias, .out = rows(out, step)};
    multiply(backend_, {&product, 1});
  };
}

void Program::rms_norm(View out, View x, std::span<const float> weight, float eps) {
  const int size = static_cast<int>(weight.size());
  for_each_row(out, [=, this](const Step& step, int row) {
    const float* from = rows(x, step)[row];
    float* to = rows(out, step)[row];
    for (int first = 0; first < out.width; first += size) {
      kernels_.rms_norm(from + first, weight.data(), eps, size, to + first);
    }
  });
}

void Program::layer_norm(View out, View x, const float* weight, const float* bias, float eps) {
  for_each_row(out, [=, this](const Step& step, int row) {
    kernels_.layer_norm(rows(x, step)[row], weight, bias, eps, out.width, rows(out, step)[row]);
  });
}

void Program::rope(View out, View x, View cos, View sin, int head_size) {
  for_each_row(out, [=, this](const Step& step, int row) {
    const float* from = rows(x, step)[row];
    const float* cosines = rows(cos, step)[row];
    const float* sines = rows(sin, step)[row];
    float* to = rows(out, step)[row];
    if (cos.width < head_size) std::copy_n(from, out.width, to);
    for (int first = 0; first < out.width; first += head_size) {
      kernels_.rope(from + first, cosines, sines, cos.width, to + first);
    }
  });
}

void Program::activation(View out, View x, Activation kind) {
  for_each_row(out, [=, this](const Step& step, int row) {
    kernels_.activate(kind, rows(x, step)[row], nullptr, out.width, rows(out, step)[row]);
  });
}

void Program::gated_activation(View out, View x, Activation kind) {
  for_each_row(out, [=, this](const Step& step, int row) {
    const float* gate = rows(x, step)[row];
    kernels_.activate(kind, gate, gate + out.width, out.width, rows(out, step)[row]);
  });
}

void Program::add(View out, View a, View b) {
  for_each_row(out, [=, this](const Step& step, int row) {
    kernels_.add_scaled(rows(a, step)[row], rows(b, step)[row], 1, out.width, rows(out, step)[row]);
  });
}

void Program::scale(View out, View x, float factor) {
  for_each_row(out, [=, this](const Step& step, int row) {
    kernels_.scale(rows(x, step)[row], factor, out.width, rows(out, step)[row]);
  });
}

void Program::softcap(View out, View x, float cap) {
  for_each_row(out, [=, this](const Step& step, int row) {
    kernels_.softcap(rows(x, step)[row], cap, out.width, rows(out, step)[row]);
  });
}

void Program::attention(View out, View q, View k, View v, int layer) {
  for_each_row(out, [=, this](const Step& step, int row) {
    write_kv(kernels_, layers_[layer], step, row, rows(k, step)[row], rows(v, step)[row]);
  });
  stages_.back().last = [=, this](const Step& step, int /*rows*/) {
    attend(backend_, layers_[layer], step, rows(q, step), rows(out, step), attention_partials_);
  };
}

void Program::experts(View out, View x, View router_logits, const Experts& experts) {
  step_tokens_ = kStepTokensWithExperts;
  open_stage(axis_of(out)).last = [=, this](const Step& step, int count) {
    mix_experts(backend_, experts, count, rows(x, step), rows(router_logits, step), rows(out, step),
                expert_scratch_);
  };
}

void Program::set_cache(int layer, std::span<std::byte> memory) {
  layers_.at(layer).cache = memory.data();
  blocks_of_layer_[layer] = memory.size() / layers_[layer].layer.block_bytes();
}

void Program::run(const Batch& batch) {
  check(batch);
  const int tokens = static_cast<int>(batch.token_ids.size());
  // Equal parts: a short last one would read all the weights for a few tokens.
  const int part = round_up(ceil_div(tokens, ceil_div(tokens, step_tokens_)), kMostTileTokens);
  for (int first = 0; first < tokens; first += part) {
    const Step step(batch, first, std::min(tokens, first + part));
    for (const Stage& stage : stages_) {
      const int count = count_of(stage.axis, step);
      if (count == 0) continue;
      backend_.for_each_row(stage.row_operations.empty() ? 0 : count, [&](int row) {
        for (const RowOperation& operation : stage.row_operations) operation(step, row);
      });
      if (stage.last) stage.last(step, count);
    }
  }
}

Rows Program::all_rows(View view) const {
  const Buffer& buffer = buffers_[view.buffer];
  return {.data = buffer.memory.as<float>() + view.offset, .stride = buffer.stride};
}

Program::Stage& Program::open_stage(Axis axis) {
  if (stages_.empty() || stages_.back().last || stages_.back().axis != axis) {
    stages_.emplace_back().axis = axis;
  }
  return stages_.back();
}

void Program::for_each_row(View view, RowOperation operation) {
  open_stage(axis_of(view)).row_operations.push_back(std::move(operation));
}

Rows Program::rows(View view, const Step& step) const {
  Rows found = all_rows(view);
  if (buffers_[view.buffer].axis == Axis::logit_rows) found.data = found[step.earlier_logit_rows];
  return found;
}

void Program::limit_index(Index index, std::size_t rows) {
  std::size_t& limit = index_limits_[static_cast<int>(index)];
  limit = std::min(limit, rows);
}

void Program::check(const Batch& batch) const {
  const std::size_t tokens = batch.token_ids.size();
  const std::size_t sequences = batch.past_lens.size();
  require(sequences > 0 && batch.positions.size() == tokens &&
              batch.query_start.size() == sequences + 1 && batch.query_start.front() == 0 &&
              std::cmp_equal(batch.query_start.back(), tokens),
          "The batch's arrays do not agree in length.");
  require(all_below(batch.token_ids, index_limits_[static_cast<int>(Index::token_ids)]),
          "A token id is outside the vocabulary.");
  require(all_below(batch.positions, index_limits_[static_cast<int>(Index::positions)]),
          "A position is past the model's length.");
  require(std::cmp_less_equal(batch.logit_rows.size(), max_logit_rows_) &&
              all_below(batch.logit_rows, tokens) &&
              std::ranges::adjacent_find(batch.logit_rows, std::greater_equal{}) ==
                  batch.logit_rows.end(),
          "The logit rows are too many, out of order, or outside the batch.");
  require(layers_.empty() || all_below(batch.block_tables, std::ranges::min(blocks_of_layer_)),
          "A block is outside the KV cache.");
  const auto slots = static_cast<int>(batch.block_tables.size() / sequences * kBlockTokens);
  for (std::size_t index = 0; index < sequences; ++index) {
    const int count = batch.query_start[index + 1] - batch.query_start[index];
    require(count > 0 && batch.past_lens[index] >= 0 && batch.past_lens[index] <= slots - count,
            "A sequence is empty, or longer than its block table.");
  }
}

}  // namespace native
