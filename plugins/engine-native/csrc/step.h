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
  Indices logit_rows;
  Indices query_start;
  Indices past_lens;
  Indices block_tables;  // The rows end to end.
};

struct Sequence {
  int first_token = 0;
  int tokens = 0;
  int past = 0;
  Indices block_table;
};

// A run of a batch's tokens. Tokens are counted from its start.
struct Step {
  Step(const Batch& batch, int first, int end);

  Indices token_ids;
  Indices positions;
  std::vector<Sequence> sequences;
  std::vector<int> sequence_of_token;
  std::vector<int> logit_tokens;
  int earlier_logit_rows = 0;
};

}  // namespace native
