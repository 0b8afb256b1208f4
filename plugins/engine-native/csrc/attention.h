// Paged attention for one layer, shared among the threads.
#pragma once

#include "backend.h"
#include "micro_batch.h"

namespace native {

struct PagedLayer {
  AttentionLayer layer;
  int cache_group = 0;
  std::span<std::byte> cache;

  PagedHead head(const MicroBatch& ubatch, const Sequence& sequence, int kv_head) const {
    return {.start = cache.data() + (layer.head_bytes() * kv_head),
            .block_bytes = layer.block_bytes(),
            .block_table = ubatch.block_table(sequence, cache_group)};
  }
};

// Stores one token's keys and values, of all heads. A latent layer does not read `values`.
void write_kv(const Kernels& kernels, const PagedLayer& paged, const MicroBatch& ubatch, int token,
              const float* keys, const float* values);

// The micro-batch's keys and values are already in the cache. `sinks` is null, or has a logit for
// each head. `partials` is scratch memory.
void attend(Backend& backend, const PagedLayer& paged, const MicroBatch& ubatch, Rows queries,
            const float* sinks, Rows out, Scratch& partials);

}  // namespace native
