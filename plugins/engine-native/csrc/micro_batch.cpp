#include "micro_batch.h"

#include <algorithm>
#include <utility>

#include "floats.h"

namespace native {
namespace {

// Whole tiles of any instruction set, and few enough to share a prompt among the threads.
constexpr std::size_t kRowsInGroup = 24;

template <class SlotOf>
std::vector<LoraGroup> grouped(int rows, SlotOf slot_of) {
  std::vector<std::pair<int, int>> sorted;
  for (int row = 0; row < rows; ++row) {
    if (const int slot = slot_of(row); slot != 0) sorted.emplace_back(slot, row);
  }
  std::ranges::sort(sorted);
  std::vector<LoraGroup> groups;
  for (const auto& [slot, row] : sorted) {
    if (groups.empty() || groups.back().slot != slot || groups.back().rows.size() == kRowsInGroup) {
      groups.emplace_back().slot = slot;
    }
    groups.back().rows.push_back(row);
  }
  return groups;
}

// Whether no token before `end` attends to one from `end` on. The last of them decides.
bool can_end_at(const Batch& batch, int end) {
  if (batch.attention_ends.empty()) return true;
  const auto index = std::ranges::lower_bound(batch.query_start, end) - batch.query_start.begin();
  return batch.attention_ends[end - 1] ==
         batch.past_lens[index - 1] + end - batch.query_start[index - 1];
}

}  // namespace

std::vector<int> micro_batch_ends(const Batch& batch, int wanted, int multiple, bool is_causal) {
  const int tokens = static_cast<int>(batch.token_ids.size());
  // Equal parts: a short last one would read all the weights for a few tokens.
  const int part = round_up(ceil_div(tokens, ceil_div(tokens, wanted)), multiple);
  std::vector<int> ends;
  for (int first = 0; first < tokens; first = ends.back()) {
    int end = std::min(tokens, first + part);
    while (!is_causal && !can_end_at(batch, end)) ++end;
    ends.push_back(end);
  }
  return ends;
}

MicroBatch::MicroBatch(const Batch& batch, int first, int end)
    : batch(batch), first_token(first), tokens(end - first) {
  for (int index = 0; index < std::ssize(batch.past_lens); ++index) {
    const int start = std::max(first, batch.query_start[index]);
    const int count = std::min(end, batch.query_start[index + 1]) - start;
    if (count <= 0) continue;
    const int earlier_tokens = start - batch.query_start[index];
    Sequence sequence{.index = index,
                      .first_token = start - first,
                      .tokens = count,
                      .past = batch.past_lens[index] + earlier_tokens};
    if (!batch.write_slots.empty()) {
      sequence.write_slot = batch.write_slots[index];
      sequence.read_slot = earlier_tokens == 0 ? batch.read_slots[index] : sequence.write_slot;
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
  if (batch.lora_slots.empty()) return;
  const auto slot_of = [&](int token) {
    return batch.lora_slots[sequences[sequence_of_token[token]].index];
  };
  lora_token_groups = grouped(tokens, slot_of);
  lora_logit_groups = grouped(static_cast<int>(logit_tokens.size()),
                              [&](int row) { return slot_of(logit_tokens[row]); });
}

Indices MicroBatch::block_table(const Sequence& sequence, int cache_group) const {
  const Indices tables = batch.block_tables[cache_group];
  const std::size_t width = tables.size() / batch.past_lens.size();
  return tables.subspan(sequence.index * width, width);
}

}  // namespace native
