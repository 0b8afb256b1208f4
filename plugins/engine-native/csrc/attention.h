// Paged attention for one layer, shared among the threads.
#pragma once

#include "backend.h"
#include "step.h"

namespace native {

struct PagedLayer {
  AttentionLayer layer;
  std::byte* cache = nullptr;

  PagedHead head(const Sequence& sequence, int kv_head) const {
    return {.start = cache + (2 * layer.keys_bytes() * kv_head),
            .block_bytes = layer.block_bytes(),
            .block_table = sequence.block_table};
  }
};

// Stores one token's keys and values, of all heads.
void write_kv(const Kernels& kernels, const PagedLayer& paged, const Step& step, int token,
              const float* keys, const float* values);

// The step's own keys and values are in the cache already. `partials` is scratch memory.
void attend(Backend& backend, const PagedLayer& paged, const Step& step, Rows queries, Rows out,
            Scratch& partials);

}  // namespace native
