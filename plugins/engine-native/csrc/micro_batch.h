// A batch, and the micro-batches that it is cut into (llama.cpp's ubatch).
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace native {

using Indices = std::span<const std::int32_t>;

// As `engine.contract.Batch`.
struct Batch {
  Indices token_ids;
  Indices positions;
  Indices rope_positions;
  Indices logit_rows;
  Indices query_start;
  Indices past_lens;
  // One for each cache group, with its rows end to end.
  std::vector<Indices> block_tables;
  // Empty for a model without recurrent state.
  Indices read_slots;
  Indices write_slots;
  // Each of these is empty where the contract's is None.
  // NOLINTBEGIN(*-member-init): GCC warns without the initializers.
  Indices attention_ends = {};
  std::span<const float> input_embeddings = {};
  Indices embedding_rows = {};
  Indices lora_slots = {};
  // NOLINTEND(*-member-init)
};

// Where each micro-batch ends. It has about `wanted` tokens, and more only where a bidirectional
// span would otherwise be cut.
std::vector<int> micro_batch_ends(const Batch& batch, int wanted, int multiple, bool is_causal);

// A few rows, in ascending order, that have the same adapter.
struct LoraGroup {
  int slot = 0;
  std::vector<int> rows;
};

struct Sequence {
  int index = 0;  // In the batch.
  int first_token = 0;
  int tokens = 0;
  int past = 0;
  int read_slot = 0;
  int write_slot = 0;
};

// Consecutive tokens of a batch, indexed from the first of them. The batch must outlive it.
struct MicroBatch {
  MicroBatch(const Batch& batch, int first, int end);

  Indices block_table(const Sequence& sequence, int cache_group) const;

  const Batch& batch;
  int first_token;
  int tokens;
  std::vector<Sequence> sequences;
  std::vector<int> sequence_of_token;
  std::vector<int> logit_tokens;
  int earlier_logit_rows = 0;
  std::vector<LoraGroup> lora_token_groups;
  std::vector<LoraGroup> lora_logit_groups;
};

}  // namespace native
