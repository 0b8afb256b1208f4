// The tokens that run together.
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
  // NOLINTBEGIN(*-member-init): GCC wants them.
  Indices attention_ends = {};
  std::span<const float> input_embeddings = {};
  Indices embedding_rows = {};
  Indices lora_slots = {};
  // NOLINTEND(*-member-init)
};

// Where to end each step of a batch, so that it has about `wanted` tokens. A step is longer only
// where tokens see later ones, since those must run with them.
std::vector<int> step_ends(const Batch& batch, int wanted, int multiple, bool is_causal);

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

// A run of a batch's tokens. Tokens are counted from its start. The batch must outlive it.
struct Step {
  Step(const Batch& batch, int first, int end);

  Indices block_table(const Sequence& sequence, int cache_group) const;

  const Batch& batch;
  int first_token;
  int tokens;
  std::vector<Sequence> sequences;
  std::vector<int> sequence_of_token;
  std::vector<int> logit_tokens;
  int earlier_logit_rows = 0;
  std::vector<LoraGroup> adapted_tokens;
  std::vector<LoraGroup> adapted_logit_rows;
};

}  // namespace native
