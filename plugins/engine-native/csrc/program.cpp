#include "program.h"

#include <stdexcept>
#include <utility>

namespace native {
namespace {

// Few enough for the buffers to stay in the caches, and enough to pay for reading the weights.
constexpr int kMicroBatchTokens = 256;
// An expert sees only a small share of a micro-batch's tokens.
constexpr int kMicroBatchTokensWithExperts = 1024;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

bool all_below(Indices values, std::size_t limit) {
  return std::ranges::all_of(
      values, [&](std::int32_t value) { return static_cast<std::uint32_t>(value) < limit; });
}

bool are_ascending_rows(Indices rows, const Batch& batch) {
  return all_below(rows, batch.token_ids.size()) &&
         std::ranges::adjacent_find(rows, std::greater_equal{}) == rows.end();
}

}  // namespace

Program::Program(Backend& backend, int max_logit_rows, int max_top_k, int max_span)
    : backend_(backend),
      kernels_(backend.kernels),
      max_logit_rows_(max_logit_rows),
      max_top_k_(max_top_k),
      ubatch_tokens_(max_top_k == 0 ? kMicroBatchTokens : kMicroBatchTokensWithExperts),
      max_ubatch_tokens_(ubatch_tokens_ + max_span),
      routing_(max_ubatch_tokens_, max_top_k) {}

void Program::add_buffer(int width, Axis axis) {
  const int stride = row_stride(width);
  buffers_.push_back({.axis = axis, .stride = stride, .memory = {}});
  const std::size_t capacity = axis == Axis::logit_rows ? max_logit_rows_ : max_rows(axis);
  buffers_.back().memory.reserve<float>(capacity * stride);
}

void Program::add_layer(const AttentionLayer& layer, int cache_group) {
  layers_.push_back({.layer = layer, .cache_group = cache_group, .cache = {}});
}

void Program::add_state(const StateLayer& layer) {
  states_.push_back({.layer = layer, .slots = {}});
}

void Program::set_cache(int layer, std::span<std::byte> memory) {
  layers_.at(layer).cache = memory;
}

void Program::set_slots(int state, std::span<float> memory) { states_.at(state).slots = memory; }

void Program::run(const Batch& batch) {
  check(batch);
  const bool is_causal = max_ubatch_tokens_ == ubatch_tokens_;
  int first = 0;
  for (const int end : micro_batch_ends(batch, ubatch_tokens_, kMaxTileTokens, is_causal)) {
    require(end - first <= max_ubatch_tokens_, "A bidirectional span is longer than the limit.");
    const MicroBatch ubatch(batch, std::exchange(first, end), end);
    for (const Stage& stage : stages_) {
      if (count_of(stage.origin, ubatch) == 0) continue;
      const int count = count_of(stage.axis, ubatch);
      backend_.for_each_row(stage.row_operations.empty() ? 0 : count, [&](int row) {
        for (const RowOperation& operation : stage.row_operations) operation(ubatch, row);
      });
      if (stage.batch_operation) stage.batch_operation(ubatch);
    }
  }
}

Rows Program::all_rows(View view) const {
  const Buffer& buffer = buffers_[view.buffer];
  return {.data = buffer.memory.as<float>() + view.offset, .stride = buffer.stride};
}

int Program::count_of(Axis axis, const MicroBatch& ubatch) const {
  if (axis == Axis::pairs) return routing_.rows();
  return axis == Axis::tokens ? ubatch.tokens : static_cast<int>(ubatch.logit_tokens.size());
}

std::size_t Program::max_rows(Axis axis) const {
  return static_cast<std::size_t>(max_ubatch_tokens_) * (axis == Axis::pairs ? max_top_k_ : 1);
}

Program::Stage& Program::open_stage(Axis axis) {
  if (stages_.empty() || stages_.back().batch_operation || stages_.back().axis != axis) {
    stages_.emplace_back().axis = axis;
    stages_.back().origin = axis == Axis::pairs ? routed_axis_ : axis;
  }
  return stages_.back();
}

void Program::for_each_row(View view, RowOperation operation) {
  open_stage(axis_of(view)).row_operations.push_back(std::move(operation));
}

Rows Program::rows(View view, const MicroBatch& ubatch) const {
  Rows found = all_rows(view);
  if (buffers_[view.buffer].axis == Axis::logit_rows) found.data = found[ubatch.earlier_logit_rows];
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
              batch.rope_positions.size() == tokens && batch.query_start.size() == sequences + 1 &&
              batch.query_start.front() == 0 && std::cmp_equal(batch.query_start.back(), tokens),
          "The batch's arrays do not agree in length.");
  const auto is_in_tables = [&](Index index) {
    return all_below(indices_of(index, batch), index_limits_[static_cast<int>(index)]);
  };
  require(is_in_tables(Index::token_ids), "A token id is outside the vocabulary.");
  require(is_in_tables(Index::positions) && is_in_tables(Index::rope_positions),
          "A position is past the model's length.");
  require(std::cmp_less_equal(batch.logit_rows.size(), max_logit_rows_) &&
              are_ascending_rows(batch.logit_rows, batch),
          "The logit rows are too many, out of order, or outside the batch.");
  for (std::size_t index = 0; index < sequences; ++index) {
    require(batch.query_start[index + 1] > batch.query_start[index] && batch.past_lens[index] >= 0,
            "A sequence is empty, or has a negative length.");
  }
  check_blocks(batch);
  check_slots(batch);
  check_attention_ends(batch);
  check_input_embeddings(batch);
  require(batch.lora_slots.empty() ||
              (batch.lora_slots.size() == sequences && all_below(batch.lora_slots, lora_slots_)),
          "A sequence has no LoRA slot, or one that does not exist.");
}

void Program::check_attention_ends(const Batch& batch) {
  const Indices ends = batch.attention_ends;
  if (ends.empty()) return;
  require(ends.size() == batch.token_ids.size(), "The attention ends are not one for each token.");
  for (std::size_t index = 0; index < batch.past_lens.size(); ++index) {
    const int first = batch.query_start[index];
    const Indices own = ends.subspan(first, batch.query_start[index + 1] - first);
    std::int64_t seen = batch.past_lens[index];
    require(std::ranges::is_sorted(own) &&
                std::ranges::all_of(own, [&](int end) { return end >= ++seen; }) &&
                own.back() == seen,
            "An attention end decreases, excludes its own token, or is past its sequence.");
  }
}

void Program::check_input_embeddings(const Batch& batch) const {
  const Indices rows = batch.embedding_rows;
  require(are_ascending_rows(rows, batch) &&
              (input_size_ == 0 || batch.input_embeddings.size() == rows.size() * input_size_),
          "The input embeddings are of another size, out of order, or outside the batch.");
}

void Program::check_blocks(const Batch& batch) const {
  std::vector<std::size_t> blocks(batch.block_tables.size(), kNoLimit);
  for (const PagedLayer& paged : layers_) {
    require(std::cmp_less(paged.cache_group, blocks.size()), "A cache group has no block tables.");
    std::size_t& limit = blocks[paged.cache_group];
    limit = std::min(limit, paged.cache.size() / paged.layer.block_bytes());
  }
  const std::size_t sequences = batch.past_lens.size();
  for (std::size_t group = 0; group < blocks.size(); ++group) {
    const Indices tables = batch.block_tables[group];
    require(all_below(tables, blocks[group]), "A block is outside the KV cache.");
    const auto capacity = static_cast<int>(tables.size() / sequences * kBlockTokens);
    for (std::size_t index = 0; index < sequences; ++index) {
      const int count = batch.query_start[index + 1] - batch.query_start[index];
      require(batch.past_lens[index] <= capacity - count,
              "A sequence is longer than its block table.");
    }
  }
}

void Program::check_slots(const Batch& batch) const {
  std::size_t slots = kNoLimit;
  for (const State& state : states_) {
    const auto floats =
        std::visit([](const auto& layer) { return layer.slot_floats(); }, state.layer);
    if (floats != 0) slots = std::min(slots, state.slots.size() / floats);
  }
  const bool needs_slots = !states_.empty() || !batch.write_slots.empty();
  for (const Indices wanted : {batch.read_slots, batch.write_slots}) {
    require(!needs_slots || (wanted.size() == batch.past_lens.size() && all_below(wanted, slots)),
            "A sequence has no slot, or one outside the recurrent state.");
  }
}

}  // namespace native
