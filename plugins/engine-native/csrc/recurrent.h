// Layers whose state lives in slots, as in `engine.contract.Recur`, shared among the threads.
#pragma once

#include <variant>

#include "backend.h"
#include "micro_batch.h"

namespace native {

// A slot holds the last `kernel_size - 1` inputs, the oldest first.
struct ConvLayer {
  int channels = 0;
  int kernel_size = 0;

  std::size_t slot_floats() const { return static_cast<std::size_t>(kernel_size - 1) * channels; }
};

// A slot holds each head's state in strips of kStripColumns value channels.
struct RecurrenceLayer {
  Recurrence kind = Recurrence::gated_delta_rule;
  int heads = 0;
  int key_heads = 0;
  int key_size = 0;
  int value_size = 0;

  int strips_in_head() const { return ceil_div(value_size, kStripColumns); }
  std::size_t strip_floats() const { return static_cast<std::size_t>(key_size) * kStripColumns; }
  std::size_t slot_floats() const { return strip_floats() * strips_in_head() * heads; }
};

using StateLayer = std::variant<ConvLayer, RecurrenceLayer>;

// `weight` is `[kernel_size][channels]`. `bias` may be null.
void causal_conv(Backend& backend, const ConvLayer& layer, float* slots, const MicroBatch& ubatch,
                 Rows x, const float* weight, const float* bias, Rows out);

// `inputs` are those of the micro-batch's first token, and of all heads.
void recur(Backend& backend, const RecurrenceLayer& layer, float* slots, const MicroBatch& ubatch,
           const RecurrenceInputs& inputs, Rows out);

}  // namespace native
