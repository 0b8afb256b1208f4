#include "step.h"

#include <algorithm>

namespace native {

Step::Step(const Batch& batch, int first, int end)
    : token_ids(batch.token_ids.subspan(first, end - first)),
      positions(batch.positions.subspan(first, end - first)) {
  const std::size_t width = batch.block_tables.size() / batch.past_lens.size();
  for (std::size_t index = 0; index < batch.past_lens.size(); ++index) {
    const int start = std::max(first, batch.query_start[index]);
    const int tokens = std::min(end, batch.query_start[index + 1]) - start;
    if (tokens <= 0) continue;
    sequence_of_token.insert(sequence_of_token.end(), tokens, static_cast<int>(sequences.size()));
    sequences.push_back({.first_token = start - first,
                         .tokens = tokens,
                         .past = batch.past_lens[index] + start - batch.query_start[index],
                         .block_table = batch.block_tables.subspan(index * width, width)});
  }
  for (const int token : batch.logit_rows) {
    if (token < first) {
      ++earlier_logit_rows;
    } else if (token < end) {
      logit_tokens.push_back(token - first);
    }
  }
}

}  // namespace native
