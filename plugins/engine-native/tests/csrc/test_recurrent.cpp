#include <cmath>
#include <cstring>
#include <functional>

#include "recurrent.h"
#include "testing.h"

namespace native::testing {
namespace {

constexpr int kLength = 23;
constexpr int kSlots = 3;

// Runs a step of a sequence. Its tokens' rows start at `first`.
using Layer = std::function<void(Backend&, float* slots, const MicroBatch&, int first, Rows out)>;

// In steps that end at `ends`, on slots that start out full of NaN. Every other step changes slot.
Row in_steps(Backend& backend, const Layer& layer, std::size_t slot_floats, int width,
             const std::vector<int>& ends) {
  Row slots((kSlots * slot_floats) + 1, NAN);
  Row out(kLength * width);
  int past = 0;
  int slot = 0;
  bool moves = true;
  for (const int end : ends) {
    const int next = moves ? (slot + 1) % kSlots : slot;
    const SingleSequence sequence{
        .ids = arange(end - past), .past = past, .read_slot = slot, .write_slot = next};
    const Batch batch = sequence.batch();
    const Row before = slots;
    layer(backend, slots.data(), MicroBatch(batch, 0, end - past), past,
          {.data = &out[past * width], .stride = width});
    for (int other = 0; other < kSlots; ++other) {
      const std::size_t at = other * slot_floats;
      expect(other == next || std::memcmp(&slots[at], &before[at], 4 * slot_floats) == 0,
             "only the write slot changes");
    }
    past = end;
    slot = next;
    moves = !moves;
  }
  return out;
}

void check(const Kernels& kernels, const Layer& layer, std::size_t slot_floats, const Row& wanted,
           const std::string& what) {
  const int width = static_cast<int>(wanted.size()) / kLength;
  Backend alone(kernels, 1, true);
  const Row whole = in_steps(alone, layer, slot_floats, width, {kLength});
  expect_near(whole, wanted, 2e-5, what);
  Backend shared(kernels, 3, true);
  expect(in_steps(shared, layer, slot_floats, width, {1, 2, 4, 11, 12, kLength}) == whole,
         what + " depends on the steps");
}

Rows rows_from(Row& all, int first) {
  const std::ptrdiff_t width = std::ssize(all) / kLength;
  return {.data = &all[first * width], .stride = width};
}

}  // namespace

void test_causal_conv(const Kernels& kernels) {
  for (const ConvLayer conv :
       std::initializer_list<ConvLayer>{{.channels = 531, .kernel_size = 4},
                                        {.channels = 7, .kernel_size = 3},
                                        {.channels = 17, .kernel_size = 1}}) {
    const std::vector<Row> x = random_rows(kLength, conv.channels);
    const std::vector<Row> taps = random_rows(conv.kernel_size, conv.channels);
    const Row bias = random_row(conv.kernel_size == 3 ? 0 : conv.channels);
    std::vector<Row> wanted(kLength);
    for (int at = 0; at < kLength; ++at) wanted[at] = reference::causal_conv(x, taps, bias, at);

    Row all_x = flattened(x);
    const Row weight = flattened(taps);
    const Layer layer = [&](Backend& backend, float* slots, const MicroBatch& ubatch, int first,
                            Rows out) {
      causal_conv(backend, conv, slots, ubatch, rows_from(all_x, first), weight.data(),
                  bias.empty() ? nullptr : bias.data(), out);
    };
    check(kernels, layer, conv.slot_floats(), flattened(wanted), "causal_conv");
  }
}

void test_recurrence(const Kernels& kernels) {
  for (RecurrenceLayer spec : std::initializer_list<RecurrenceLayer>{
           {.heads = 6, .key_heads = 2, .key_size = 13, .value_size = 37},
           {.heads = 1, .key_heads = 1, .key_size = 1, .value_size = 3},
           {.heads = 2, .key_heads = 2, .key_size = 16, .value_size = 64}}) {
    Row q = random_row(kLength * spec.key_heads * spec.key_size);
    Row k = random_row(q.size(), 0.25F);
    Row v = random_row(kLength * spec.heads * spec.value_size);
    Row log_decay = random_row(kLength * spec.heads, 0.3F);
    Row rate = random_row(log_decay.size(), 0.5F);
    for (float& value : log_decay) value = -std::fabs(value);
    log_decay[9] = -1000;

    for (const Recurrence kind : {Recurrence::gated_delta_rule, Recurrence::selective_scan}) {
      spec.kind = kind;
      std::vector states(spec.heads, std::vector(spec.value_size, Row(spec.key_size)));
      std::vector<Row> wanted(kLength * spec.heads);
      for (int at = 0; at < kLength * spec.heads; ++at) {
        const int key = at / (spec.heads / spec.key_heads) * spec.key_size;
        wanted[at] = reference::recur(
            kind, states[at % spec.heads], Values(q).subspan(key, spec.key_size),
            Values(k).subspan(key, spec.key_size),
            Values(v).subspan(at * spec.value_size, spec.value_size), log_decay[at], rate[at]);
      }
      const Layer layer = [&](Backend& backend, float* slots, const MicroBatch& ubatch, int first,
                              Rows out) {
        const RecurrenceInputs inputs{.q = rows_from(q, first),
                                      .k = rows_from(k, first),
                                      .v = rows_from(v, first),
                                      .log_decay = rows_from(log_decay, first),
                                      .rate = rows_from(rate, first)};
        recur(backend, spec, slots, ubatch, inputs, out);
      };
      check(kernels, layer, spec.slot_floats(), flattened(wanted), "recurrence");
    }
  }
}

}  // namespace native::testing
