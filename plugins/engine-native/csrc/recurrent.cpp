#include "recurrent.h"

namespace native {
namespace {

// A task's channels: few enough for its rows to stay in the L1 cache.
constexpr int kConvChannels = 512;

}  // namespace

void causal_conv(Backend& backend, const ConvLayer& layer, float* slots, const MicroBatch& ubatch,
                 Rows x, const float* weight, const float* bias, Rows out) {
  const int kept = layer.kernel_size - 1;
  const int slices = ceil_div(layer.channels, kConvChannels);
  backend.pool.run(static_cast<int>(ubatch.sequences.size()) * slices, [&](int task,
                                                                           int /*thread*/) {
    const Sequence& sequence = ubatch.sequences[task / slices];
    const int first = task % slices * kConvChannels;
    const int size = std::min(kConvChannels, layer.channels - first);
    const auto state_in = [&](int slot) {
      return Rows{.data = slots + (slot * layer.slot_floats()) + first, .stride = layer.channels};
    };
    const Rows after = state_in(sequence.write_slot);
    const Rows before = sequence.past == 0 ? after : state_in(sequence.read_slot);
    if (sequence.past == 0) {
      for (int row = 0; row < kept; ++row) std::fill_n(before[row], size, 0.0F);
    }
    // The state's rows, and then the new tokens.
    const auto input = [&](int row) {
      return row < kept ? before[row] : x[sequence.first_token + row - kept] + first;
    };

    for (int token = 0; token < sequence.tokens; ++token) {
      float* to = out[sequence.first_token + token] + first;
      const float* sum = bias != nullptr ? bias + first : nullptr;
      for (int tap = 0; tap <= kept; ++tap) {
        const float* factors = weight + (tap * layer.channels) + first;
        backend.kernels.multiply_add(input(token + tap), factors, sum, size, to);
        sum = to;
      }
    }
    for (int row = 0; row < kept; ++row) {
      std::copy_n(input(sequence.tokens + row), size, after[row]);
    }
  });
}

void recur(Backend& backend, const RecurrenceLayer& layer, float* slots, const MicroBatch& ubatch,
           const RecurrenceInputs& inputs, Rows out) {
  const int strips = layer.heads * layer.strips_in_head();
  backend.pool.run(static_cast<int>(ubatch.sequences.size()) * strips, [&](int task,
                                                                           int /*thread*/) {
    const Sequence& sequence = ubatch.sequences[task / strips];
    const int index = task % strips;
    const int head = index / layer.strips_in_head();
    const int column = index % layer.strips_in_head() * kStripColumns;
    const auto state_in = [&](int slot) {
      return slots + (slot * layer.slot_floats()) + (index * layer.strip_floats());
    };
    float* after = state_in(sequence.write_slot);
    if (sequence.past == 0) std::fill_n(after, layer.strip_floats(), 0.0F);
    const StateStrip strip{.before = sequence.past == 0 ? after : state_in(sequence.read_slot),
                           .after = after,
                           .key_size = layer.key_size,
                           .columns = std::min(kStripColumns, layer.value_size - column)};

    const int token = sequence.first_token;
    const int key_column = head / (layer.heads / layer.key_heads) * layer.key_size;
    const int value_column = (head * layer.value_size) + column;
    const RecurrenceInputs own{.q = inputs.q.from(token, key_column),
                               .k = inputs.k.from(token, key_column),
                               .v = inputs.v.from(token, value_column),
                               .log_decay = inputs.log_decay.from(token, head),
                               .rate = inputs.rate.from(token, head)};
    backend.kernels.recur(layer.kind, strip, own, sequence.tokens, out.from(token, value_column));
  });
}

}  // namespace native
