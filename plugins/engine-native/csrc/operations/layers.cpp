// The operations that keep something from step to step: attention and the recurrent layers.
#include "program.h"

namespace native {

void Program::attention(View out, View q, View k, View v, const float* sinks, int layer) {
  for_each_row(out, [=, this](const Step& step, int row) {
    write_kv(kernels_, layers_[layer], step, row, rows(k, step)[row], rows(v, step)[row]);
  });
  stages_.back().last = [=, this](const Step& step) {
    attend(backend_, layers_[layer], step, rows(q, step), sinks, rows(out, step),
           attention_partials_);
  };
}

void Program::causal_conv(View out, View x, const float* weight, const float* bias, int state) {
  const auto layer = std::get<ConvLayer>(states_.at(state).layer);
  open_stage(Axis::tokens).last = [=, this](const Step& step) {
    native::causal_conv(backend_, layer, states_[state].slots.data(), step, rows(x, step), weight,
                        bias, rows(out, step));
  };
}

void Program::recurrence(View out, View q, View k, View v, View log_decay, View rate, int state) {
  const auto layer = std::get<RecurrenceLayer>(states_.at(state).layer);
  open_stage(Axis::tokens).last = [=, this](const Step& step) {
    const RecurrenceInputs inputs{.q = rows(q, step),
                                  .k = rows(k, step),
                                  .v = rows(v, step),
                                  .log_decay = rows(log_decay, step),
                                  .rate = rows(rate, step)};
    recur(backend_, layer, states_[state].slots.data(), step, inputs, rows(out, step));
  };
}

}  // namespace native
