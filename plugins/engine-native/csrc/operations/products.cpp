// Matrix products: with one matrix, with one for each head, and with a token's adapter or experts.
#include "linear.h"
#include "program.h"

namespace native {

void Program::reserve_input(const StackPart& stack_part, std::size_t rows) {
  packed_input_.reserve<std::byte>(rows * stack_part.token_bytes());
}

TokenRange Program::packed_rows(int first, int count) const {
  return {.memory = packed_input_.as<std::byte>(), .first = first, .count = count};
}

void Program::linear(View out, View x, const FusedMatrix& matrix, const float* bias) {
  const Axis axis = axis_of(x);
  const auto tokens = [=, this](const MicroBatch& ubatch) {
    return packed_rows(0, count_of(axis, ubatch));
  };
  for (const StackPart& stack_part : StackPart::of(backend_, {matrix})) {
    reserve_input(stack_part, max_rows(axis));
    for_each_row(x, [=, this](const MicroBatch& ubatch, int row) {
      stack_part.pack(0, tokens(ubatch), row, rows(x, ubatch)[row]);
    });
    matrices_.push_back(stack_part.part(0));
    stages_.back().batch_operation = [=, this, next = matrices_.size()](const MicroBatch& ubatch) {
      const Matrix& upcoming = matrices_[next % matrices_.size()];
      backend_.pool.read_ahead({upcoming.data, upcoming.layout.bytes()});
      const Product product = stack_part.product(0, tokens(ubatch), bias, rows(out, ubatch));
      multiply(backend_, {&product, 1});
    };
  }
}

void Program::add_lora(View out, View y, View x, const LoraTarget& target) {
  lora_slots_ = std::min<std::size_t>(lora_slots_, target.slots());
  if (out.buffer != y.buffer) narrow(out, y, y.width, 0);
  const Axis axis = axis_of(out);
  open_stage(axis).batch_operation = [=, this, &target](const MicroBatch& ubatch) {
    target.add(backend_, axis == Axis::tokens ? ubatch.lora_token_groups : ubatch.lora_logit_groups,
               rows(x, ubatch), rows(out, ubatch), lora_shrunk_);
  };
}

void Program::head_linear(View out, View x, const Stack& matrices) {
  const Axis axis = axis_of(x);
  const int heads = static_cast<int>(matrices.size());
  const auto tokens = [=, this](const MicroBatch& ubatch, int head) {
    const int count = count_of(axis, ubatch);
    return packed_rows(head * count, count);
  };
  for (const StackPart& stack_part : StackPart::of(backend_, matrices)) {
    reserve_input(stack_part, heads * max_rows(axis));
    for_each_row(x, [=, this](const MicroBatch& ubatch, int row) {
      const float* from = rows(x, ubatch)[row];
      for (int head = 0; head < heads; ++head) {
        stack_part.pack(head, tokens(ubatch, head), row, from + (head * x.width / heads));
      }
    });
    stages_.back().batch_operation = [=, this](const MicroBatch& ubatch) {
      std::vector<Product> products(heads);
      for (int head = 0; head < heads; ++head) {
        products[head] = stack_part.product(head, tokens(ubatch, head), nullptr,
                                            rows(out, ubatch).from(0, head * out.width / heads));
      }
      multiply(backend_, products);
    };
  }
}

void Program::route(View out, View weights) {
  routed_axis_ = axis_of(weights);
  for_each_row(out, [=, this](const MicroBatch& ubatch, int token) {
    routing_.choose(token, std::span(rows(weights, ubatch)[token], weights.width),
                    std::span(rows(out, ubatch)[token], out.width));
  });
  stages_.back().batch_operation = [=, this](const MicroBatch& ubatch) {
    routing_.sort(count_of(axis_of(weights), ubatch), weights.width);
  };
}

void Program::dispatch(View out, View x) {
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    std::copy_n(rows(x, ubatch)[routing_.token_of(row)], out.width, rows(out, ubatch)[row]);
  });
}

void Program::expert_linear(View out, View x, const Stack& matrices, const float* biases) {
  const bool is_dispatched = axis_of(x) == Axis::pairs;
  for (const StackPart& stack_part : StackPart::of(backend_, matrices)) {
    reserve_input(stack_part, max_rows(Axis::pairs));
    for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
      const auto [expert, first_row, count] = routing_.group_of(row);
      stack_part.pack(expert, packed_rows(first_row, count), row - first_row,
                      rows(x, ubatch)[is_dispatched ? row : routing_.token_of(row)]);
    });
    stages_.back().batch_operation = [=, this](const MicroBatch& ubatch) {
      std::vector<Product> products;
      products.reserve(routing_.groups().size());
      for (const auto [expert, first_row, count] : routing_.groups()) {
        const float* bias = biases != nullptr ? biases + (expert * out.width) : nullptr;
        products.push_back(stack_part.product(expert, packed_rows(first_row, count), bias,
                                              rows(out, ubatch).from(first_row, 0)));
      }
      multiply(backend_, products);
    };
  }
}

void Program::combine(View out, View x, View chosen_weights) {
  for_each_row(out, [=, this](const MicroBatch& ubatch, int token) {
    const float* weights = rows(chosen_weights, ubatch)[token];
    float* total = rows(out, ubatch)[token];
    std::fill_n(total, out.width, 0.0F);
    for (int choice = 0; choice < chosen_weights.width; ++choice) {
      const int row = routing_.row_of(token, choice);
      if (row == Routing::kNone) break;
      kernels_.add_scaled(total, rows(x, ubatch)[row], weights[choice], out.width, total);
    }
  });
}

}  // namespace native
