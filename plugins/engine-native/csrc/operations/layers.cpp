// The operations that keep something from step to step: attention and the recurrent layers.
#include "program.h"

namespace native {

void Program::attention(View out, View q, View k, View v, const float* sinks, int layer) {
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    write_kv(kernels_, layers_[layer], ubatch, row, rows(k, ubatch)[row], rows(v, ubatch)[row]);
  });
  stages_.back().batch_operation = [=, this](const MicroBatch& ubatch) {
    attend(backend_, layers_[layer], ubatch, rows(q, ubatch), sinks, rows(out, ubatch),
           attention_partials_);
  };
}

void Program::causal_conv(View out, View x, const float* weight, const float* bias, int state) {
  const auto layer = std::get<ConvLayer>(states_.at(state).layer);
  open_stage(Axis::tokens).batch_operation = [=, this](const MicroBatch& ubatch) {
    native::causal_conv(backend_, layer, states_[state].slots.data(), ubatch, rows(x, ubatch),
                        weight, bias, rows(out, ubatch));
  };
}

void Program::recurrence(View out, View q, View k, View v, View log_decay, View rate, int state) {
  const auto layer = std::get<RecurrenceLayer>(states_.at(state).layer);
  open_stage(Axis::tokens).batch_operation = [=, this](const MicroBatch& ubatch) {
    const RecurrenceInputs inputs{.q = rows(q, ubatch),
                                  .k = rows(k, ubatch),
                                  .v = rows(v, ubatch),
                                  .log_decay = rows(log_decay, ubatch),
                                  .rate = rows(rate, ubatch)};
    recur(backend_, layer, states_[state].slots.data(), ubatch, inputs, rows(out, ubatch));
  };
}

}  // namespace native
