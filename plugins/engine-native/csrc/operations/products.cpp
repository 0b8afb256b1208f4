// Matrix products: with one matrix, with one for each head, and with a token's adapter or experts.
#include "linear.h"
#include "program.h"

namespace native {

void Program::reserve_input(const Band& band, std::size_t rows) {
  packed_input_.reserve<std::byte>(rows * band.token_bytes());
}

TokenRange Program::packed_rows(int first, int count) const {
  return {.memory = packed_input_.as<std::byte>(), .first = first, .count = count};
}

void Program::linear(View out, View x, const FusedMatrix& matrix, const float* bias) {
  const Axis axis = axis_of(x);
  const auto tokens = [=, this](const Step& step) { return packed_rows(0, count_of(axis, step)); };
  for (const Band& band : Band::of(backend_, {matrix})) {
    reserve_input(band, most_rows(axis));
    for_each_row(x, [=, this](const Step& step, int row) {
      band.pack(0, tokens(step), row, rows(x, step)[row]);
    });
    matrices_.push_back(band.part(0));
    stages_.back().last = [=, this, next = matrices_.size()](const Step& step) {
      const Matrix& upcoming = matrices_[next % matrices_.size()];
      backend_.pool.read_ahead({upcoming.data, upcoming.layout.bytes()});
      const Product product = band.product(0, tokens(step), bias, rows(out, step));
      multiply(backend_, {&product, 1});
    };
  }
}

void Program::add_lora(View out, View y, View x, const LoraTarget& target) {
  lora_slots_ = std::min<std::size_t>(lora_slots_, target.slots());
  if (out.buffer != y.buffer) narrow(out, y, y.width, 0);
  const Axis axis = axis_of(out);
  open_stage(axis).last = [=, this, &target](const Step& step) {
    target.add(backend_, axis == Axis::tokens ? step.adapted_tokens : step.adapted_logit_rows,
               rows(x, step), rows(out, step), lora_shrunk_);
  };
}

void Program::head_linear(View out, View x, const Stack& matrices) {
  const Axis axis = axis_of(x);
  const int heads = static_cast<int>(matrices.size());
  const auto tokens = [=, this](const Step& step, int head) {
    const int count = count_of(axis, step);
    return packed_rows(head * count, count);
  };
  for (const Band& band : Band::of(backend_, matrices)) {
    reserve_input(band, heads * most_rows(axis));
    for_each_row(x, [=, this](const Step& step, int row) {
      const float* from = rows(x, step)[row];
      for (int head = 0; head < heads; ++head) {
        band.pack(head, tokens(step, head), row, from + (head * x.width / heads));
      }
    });
    stages_.back().last = [=, this](const Step& step) {
      std::vector<Product> products(heads);
      for (int head = 0; head < heads; ++head) {
        products[head] = band.product(head, tokens(step, head), nullptr,
                                      rows(out, step).from(0, head * out.width / heads));
      }
      multiply(backend_, products);
    };
  }
}

void Program::route(View out, View weights) {
  routed_axis_ = axis_of(weights);
  for_each_row(out, [=, this](const Step& step, int token) {
    routing_.choose(token, std::span(rows(weights, step)[token], weights.width),
                    std::span(rows(out, step)[token], out.width));
  });
  stages_.back().last = [=, this](const Step& step) {
    routing_.sort(count_of(axis_of(weights), step), weights.width);
  };
}

void Program::dispatch(View out, View x) {
  for_each_row(out, [=, this](const Step& step, int row) {
    std::copy_n(rows(x, step)[routing_.token_of(row)], out.width, rows(out, step)[row]);
  });
}

void Program::expert_linear(View out, View x, const Stack& matrices, const float* biases) {
  const bool is_dispatched = axis_of(x) == Axis::pairs;
  for (const Band& band : Band::of(backend_, matrices)) {
    reserve_input(band, most_rows(Axis::pairs));
    for_each_row(out, [=, this](const Step& step, int row) {
      const auto [expert, first_row, count] = routing_.group_of(row);
      band.pack(expert, packed_rows(first_row, count), row - first_row,
                rows(x, step)[is_dispatched ? row : routing_.token_of(row)]);
    });
    stages_.back().last = [=, this](const Step& step) {
      std::vector<Product> products;
      products.reserve(routing_.groups().size());
      for (const auto [expert, first_row, count] : routing_.groups()) {
        const float* bias = biases != nullptr ? biases + (expert * out.width) : nullptr;
        products.push_back(band.product(expert, packed_rows(first_row, count), bias,
                                        rows(out, step).from(first_row, 0)));
      }
      multiply(backend_, products);
    };
  }
}

void Program::combine(View out, View x, View chosen_weights) {
  for_each_row(out, [=, this](const Step& step, int token) {
    const float* weights = rows(chosen_weights, step)[token];
    float* total = rows(out, step)[token];
    std::fill_n(total, out.width, 0.0F);
    for (int choice = 0; choice < chosen_weights.width; ++choice) {
      const int row = routing_.row_of(token, choice);
      if (row == Routing::kNone) break;
      kernels_.add_scaled(total, rows(x, step)[row], weights[choice], out.width, total);
    }
  });
}

}  // namespace native
