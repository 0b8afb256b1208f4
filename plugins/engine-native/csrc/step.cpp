#include "step.h"

#include <algorithm>

namespace native {

Step::Step(const Batch& batch, int first, int end)
    : batch(batch), first_token(first), tokens(end - first) {
  for (int index = 0; index < std::ssize(batch.past_lens); ++index) {
    const int start = std::max(first, batch.query_start[index]);
    const int count = std::min(end, batch.query_start[index + 1]) - start;
    if (count <= 0) continue;
    const int in_earlier_steps = start - batch.query_start[index];
    Sequence sequence{.index = index,
                      .first_token = start - first,
                      .tokens = count,
                      .past = batch.past_lens[index] + in_earlier_steps};
    if (!batch.write_slots.empty()) {
      sequence.write_slot = batch.write_slots[index];
      sequence.read_slot = in_earlier_steps == 0 ? batch.read_slots[index] : sequence.write_slot;
    }
    sequence_of_token.insert(sequence_of_token.end(), count, static_cast<int>(sequences.size()));
    sequences.push_back(sequence);
  }
  for (const int token : batch.logit_rows) {
    if (token < first) {
      ++earlier_logit_rows;
    } else if (token < end) {
      logit_tokens.push_back(token - first);
    }
  }
}

Indices Step::block_table(const Sequence& sequence, int cache_group) const {
  const Indices tables = batch.block_tables[cache_group];
  const std::size_t width = tables.size() / batch.past_lens.size();
  return tables.subspan(sequence.index * width, width);
}

}  // namespace native
