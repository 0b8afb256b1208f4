// Paged attention for one layer, shared among the threads.
#pragma once

#include "backend.h"
#include "step.h"

namespace native {

struct PagedLayer {
  AttentionLayer layer;
  int cache_group = 0;
  std::span<std::byte> cache;

  PagedHead head(const Step& step, const Sequence& sequence, int kv_head) const {
    return {.start = cache.data() + (layer.head_bytes() * kv_head),
            .block_bytes = layer.block_bytes(),
            .block_table = step.block_table(sequence, cache_group)};
  }
};

// Stores one token's keys and values, of all heads. A latent layer does not read `values`.
void write_kv(const Kernels& kernels, const PagedLayer& paged, const Step& step, int token,
              const float* keys, const float* values);

// The step's own keys and values are in the cache already. `sinks` is null, or has a score for
// each head. `partials` is scratch memory.
void attend(Backend& backend, const PagedLayer& paged, const Step& step, Rows queries,
            const float* sinks, Rows out, Scratch& partials);

}  // namespace native
