// The gated delta rule and the selective scan. A state's value channels do not depend on each
// other, so one strip of them takes all its tokens in turn while it is in the L1 cache.
#pragma once

#include "kernels/tiles.h"

namespace native {
namespace {

constexpr int kStripVectors = kStripColumns / kLanes;
constexpr int kStripRowBytes = 4 * kStripColumns;

// One pass over the state for each token: it updates a row, and adds that to the token's result
// and to the next token's `k @ S`.
template <bool kDeltaRule>
void recur_as(const StateStrip& strip, const RecurrenceInputs& inputs, int tokens, Rows out) {
  const int key_size = strip.key_size;
  const float* before = strip.before;
  float* after = strip.after;
  const auto span_of = [&](int v) {
    return VectorSlice{.first = v * kLanes, .count = strip.columns - (v * kLanes)};
  };

  Floats kv_memory[kStripVectors] = {};
  if constexpr (kDeltaRule) {
    for (int row = 0; row < key_size; ++row) {
      const Floats key = splat(inputs.k[0][row]);
      NATIVE_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        const auto state = load<Floats>(before + (row * kStripColumns) + (v * kLanes));
        kv_memory[v] = fma(key, state, kv_memory[v]);
      }
    }
  }

  for (int token = 0; token < tokens; ++token, before = after) {
    const bool is_last = token + 1 == tokens;
    const float* queries = inputs.q[token];
    const float* keys = inputs.k[token];
    const float* next_keys = is_last ? keys : inputs.k[token + 1];
    const Floats decay = exp(splat(*inputs.log_decay[token]));
    Floats added[kStripVectors];
    Floats result[kStripVectors] = {};
    NATIVE_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      added[v] = fma(-decay, kv_memory[v], span_of(v).read(inputs.v[token])) * *inputs.rate[token];
      kv_memory[v] = Floats{};
    }
    // The thread's next task is most likely the next strip.
    Prefetcher next(reinterpret_cast<const std::byte*>(strip.before), key_size * kStripRowBytes,
                    is_last ? 64 : 0);
    for (int row = 0; row < key_size; ++row) {
      next.advance<kStripRowBytes>();
      const Floats query = splat(queries[row]);
      const Floats key = splat(keys[row]);
      const Floats next_key = splat(next_keys[row]);
      NATIVE_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        const int at = (row * kStripColumns) + (v * kLanes);
        const Floats state = fma(key, added[v], load<Floats>(before + at) * decay);
        store(after + at, state);
        result[v] = fma(query, state, result[v]);
        if constexpr (kDeltaRule) kv_memory[v] = fma(next_key, state, kv_memory[v]);
      }
    }
    NATIVE_UNROLL
    for (int v = 0; v < kStripVectors; ++v) span_of(v).write(out[token], result[v]);
  }
}

void recur(Recurrence kind, const StateStrip& strip, const RecurrenceInputs& inputs, int tokens,
           Rows out) {
  if (kind == Recurrence::gated_delta_rule) return recur_as<true>(strip, inputs, tokens, out);
  recur_as<false>(strip, inputs, tokens, out);
}

}  // namespace
}  // namespace native
