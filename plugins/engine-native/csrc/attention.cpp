#include "attention.h"

#include <cmath>
#include <numeric>

namespace native {
namespace {

// The queries that share one pass over a segment's keys and values, while those are in the CPU
// cache.
constexpr int kQueriesInBlock = 64;
// Split-KV, as in flash decoding, is used if there would be fewer tasks than this for each thread.
constexpr int kTasksPerThread = 4;
// A split needs a partial result for each segment. Query blocks are taken in rounds whose results
// fit this many floats, and at least one in a round.
constexpr std::size_t kMaxPartialFloats = 8 << 20;
// The queries whose partial results one task merges.
constexpr int kQueriesInMerge = 8;

// Some tokens of one sequence, with the query heads of one KV head.
struct QueryBlock {
  const Sequence* sequence;
  int kv_head;
  int first_token;
  int tokens;
  int first_segment;
  int end_segment;

  int segments() const { return end_segment - first_segment; }
};

// What a thread's scratch memory holds. Each part is sized for the largest query block. After them
// come a segment's values, if the layer is latent.
enum ScratchPart : std::uint8_t { kTotals, kPackedQueries, kPartials, kScratchParts };

class Attention {
 public:
  Attention(Backend& backend, const PagedLayer& paged, const MicroBatch& ubatch, Rows queries,
            const float* sinks, Rows out)
      : backend_(backend),
        kernels_(backend.kernels),
        paged_(paged),
        layer_(paged.layer),
        ubatch_(ubatch),
        group_(layer_.heads / layer_.kv_heads),
        key_layout_{.columns = layer_.head_size, .type = layer_.cache_type},
        queries_(queries),
        sinks_(sinks),
        out_(out) {
    // A whole number of tiles, whatever the group. Head by head, so that a thread finds shared
    // prefix blocks in its CPU cache.
    const int tile = kernels_.float_tile_tokens;
    const int max_tokens =
        round_up(ceil_div(kQueriesInBlock, group_), tile / std::gcd(tile, group_));
    const std::size_t query_floats = std::max(layer_.partial_floats(), layer_.padded_head_size());
    for (int kv_head = 0; kv_head < layer_.kv_heads; ++kv_head) {
      for (const Sequence& sequence : ubatch.sequences) {
        for (int first = 0; first < sequence.tokens; first += max_tokens) {
          const int tokens = std::min(max_tokens, sequence.tokens - first);
          const Visible seen = visible_to(sequence, sequence.first_token + first, tokens);
          blocks_.push_back({.sequence = &sequence,
                             .kv_head = kv_head,
                             .first_token = sequence.first_token + first,
                             .tokens = tokens,
                             .first_segment = seen.first / kSegmentTokens,
                             .end_segment = ceil_div(seen.end, kSegmentTokens)});
          block_floats_ = std::max(block_floats_, query_floats * tokens * group_);
        }
      }
    }
    const std::size_t values_bytes = layer_.is_latent() ? layer_.values_bytes() : 0;
    backend.reserve_scratch((kScratchParts * block_floats_) +
                            (kSegmentBlocks * values_bytes / sizeof(float)));
  }

  void run(Scratch& partials) {
    if (!should_split()) {
      return backend_.pool.run(static_cast<int>(blocks_.size()), [&](int index, int thread) {
        const Rows totals = scratch(thread, kTotals);
        accumulate(blocks_[index], totals, thread);
        finish(blocks_[index], 0, blocks_[index].tokens * group_, totals);
      });
    }
    for (auto first = blocks_.begin(); first != blocks_.end();) {
      auto end = first + 1;
      std::size_t floats = floats_if_split(*first);
      for (; end != blocks_.end() && floats + floats_if_split(*end) <= kMaxPartialFloats; ++end) {
        floats += floats_if_split(*end);
      }
      const std::size_t capacity = std::bit_ceil(std::max(floats, kMaxPartialFloats));
      run_split({first, end}, partials.reserve<float>(capacity));
      first = end;
    }
  }

 private:
  // The size of one partial result for each query.
  std::size_t floats_of(const QueryBlock& block) const {
    return static_cast<std::size_t>(block.tokens) * group_ * layer_.partial_floats();
  }

  // The same for all its segments, which also measures the block's work.
  std::size_t floats_if_split(const QueryBlock& block) const {
    return floats_of(block) * block.segments();
  }

  bool should_split() const {
    std::size_t total = 0;
    std::size_t largest = 0;
    for (const QueryBlock& block : blocks_) {
      total += floats_if_split(block);
      if (block.segments() > 1) largest = std::max(largest, floats_if_split(block));
    }
    const int threads = backend_.pool.size();
    return threads > 1 && largest * kTasksPerThread * threads > total;
  }

  // The segments are merged in the order in which `accumulate` would, so the result is the same.
  void run_split(std::span<const QueryBlock> blocks, float* partials) {
    struct Merge {
      const QueryBlock* block;
      std::size_t first_piece;
      int first_query;
    };
    std::vector<QueryBlock> pieces;
    std::vector<Rows> results;
    std::vector<Merge> merges;
    for (const QueryBlock& block : blocks) {
      for (int query = 0; query < block.tokens * group_; query += kQueriesInMerge) {
        merges.push_back({.block = &block, .first_piece = pieces.size(), .first_query = query});
      }
      for (int segment = block.first_segment; segment < block.end_segment; ++segment) {
        QueryBlock& piece = pieces.emplace_back(block);
        piece.first_segment = segment;
        piece.end_segment = segment + 1;
        results.push_back({.data = partials, .stride = layer_.partial_floats()});
        partials += floats_of(block);
      }
    }
    backend_.pool.run(static_cast<int>(pieces.size()), [&](int piece, int thread) {
      accumulate(pieces[piece], results[piece], thread);
    });
    backend_.pool.run(static_cast<int>(merges.size()), [&](int index, int /*thread*/) {
      const auto [block, first_piece, first] = merges[index];
      const int end = std::min(first + kQueriesInMerge, block->tokens * group_);
      const Rows totals = results[first_piece];
      for (int later = 1; later < block->segments(); ++later) {
        merge(results[first_piece + later].from(first, 0), end - first, totals.from(first, 0));
      }
      finish(*block, first, end, totals);
    });
  }

  void accumulate(const QueryBlock& block, Rows totals, int thread) const {
    PackedInput packed = backend_.input_for(key_layout_);
    packed.tokens = block.tokens * group_;
    packed.data = reinterpret_cast<std::byte*>(scratch(thread, kPackedQueries).data);
    for (int query = 0; query < packed.tokens; ++query) {
      kernels_.pack_input(head_row(block, query, queries_, layer_.head_size), key_layout_, packed,
                          query);
      totals[query][layer_.sum_index()] = 0;
    }

    const Sequence& sequence = *block.sequence;
    const PagedHead head = paged_.head(ubatch_, sequence, block.kv_head);
    const Visible seen = visible_to(sequence, block.first_token, block.tokens);
    const Rows partials = scratch(thread, kPartials);
    for (int segment = block.first_segment; segment < block.end_segment; ++segment) {
      const std::byte* values =
          layer_.is_latent() ? latent_values(head, segment, seen, thread) : nullptr;
      for (int first = 0; first < packed.tokens; first += packed.tile_tokens) {
        const int count = packed.tokens_in_tile(first);
        Visible visible[kMaxTileTokens];
        for (int i = 0; i < count; ++i) {
          visible[i] = visible_to(sequence, block.first_token + ((first + i) / group_), 1);
        }
        kernels_.attend_segment(layer_, head, segment, values, packed.slice(first, first + count),
                                visible, partials);
        merge(partials, count, {.data = totals[first], .stride = totals.stride});
      }
    }
  }

  const std::byte* latent_values(const PagedHead& head, int segment, Visible seen,
                                 int thread) const {
    auto* values = reinterpret_cast<std::byte*>(scratch(thread, kScratchParts).data);
    const int first = std::max(segment * kSegmentBlocks, seen.first / kBlockTokens);
    const int end = std::min((segment + 1) * kSegmentBlocks, ceil_div(seen.end, kBlockTokens));
    for (int block = first; block < end; ++block) {
      kernels_.keys_to_values(layer_, head.block(block),
                              values + (block % kSegmentBlocks * layer_.values_bytes()));
    }
    return values;
  }

  void merge(Rows partials, int count, Rows totals) const {
    for (int i = 0; i < count; ++i) kernels_.merge_partial(layer_, partials[i], totals[i]);
  }

  void finish(const QueryBlock& block, int first_query, int end_query, Rows totals) const {
    for (int query = first_query; query < end_query; ++query) {
      float sum = totals[query][layer_.sum_index()];
      if (sinks_ != nullptr) {
        sum += std::exp(sinks_[head_of(block, query)] - totals[query][layer_.largest_index()]);
      }
      const int size = layer_.value_size();
      kernels_.scale(totals[query], 1 / sum, size, head_row(block, query, out_, size));
    }
  }

  // The positions that at least one of these tokens attends to.
  Visible visible_to(const Sequence& sequence, int first_token, int tokens) const {
    const int position = sequence.past + first_token - sequence.first_token;
    const int first = layer_.window != 0 ? std::max(0, position + 1 - layer_.window) : 0;
    const Indices ends = ubatch_.batch.attention_ends;
    if (!layer_.bidirectional || ends.empty()) return {.first = first, .end = position + tokens};
    return {.first = first, .end = ends[ubatch_.first_token + first_token + tokens - 1]};
  }

  int head_of(const QueryBlock& block, int query) const {
    return (block.kv_head * group_) + (query % group_);
  }

  float* head_row(const QueryBlock& block, int query, Rows rows, int head_size) const {
    return rows[block.first_token + (query / group_)] + (head_of(block, query) * head_size);
  }

  Rows scratch(int thread, ScratchPart part) const {
    return {.data = backend_.scratch[thread].as<float>() + (part * block_floats_),
            .stride = layer_.partial_floats()};
  }

  Backend& backend_;
  const Kernels& kernels_;
  const PagedLayer& paged_;
  const AttentionLayer& layer_;
  const MicroBatch& ubatch_;
  int group_;
  Layout key_layout_;
  Rows queries_;
  const float* sinks_;
  Rows out_;
  std::vector<QueryBlock> blocks_;
  // A partial result, or a packed query, for each query of the largest block.
  std::size_t block_floats_ = 0;
};

}  // namespace

void write_kv(const Kernels& kernels, const PagedLayer& paged, const MicroBatch& ubatch, int token,
              const float* keys, const float* values) {
  const Sequence& sequence = ubatch.sequences[ubatch.sequence_of_token[token]];
  const int index = token - sequence.first_token;
  for (int kv_head = 0; kv_head < paged.layer.kv_heads; ++kv_head) {
    const int offset = kv_head * paged.layer.head_size;
    kernels.write_kv(paged.layer, paged.head(ubatch, sequence, kv_head), sequence.past + index,
                     index + 1 == sequence.tokens, keys + offset, values + offset);
  }
}

void attend(Backend& backend, const PagedLayer& paged, const MicroBatch& ubatch, Rows queries,
            const float* sinks, Rows out, Scratch& partials) {
  Attention(backend, paged, ubatch, queries, sinks, out).run(partials);
}

}  // namespace native
