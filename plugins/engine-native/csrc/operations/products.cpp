// Matrix products: with one matrix, with one for each head, and with each token's own experts.
#include "linear.h"
#include "program.h"

namespace native {
namespace {

Matrix of_stack(Matrix first, int index) {
  first.data += index * first.layout.bytes();
  return first;
}

}  // namespace

PackedInput Program::reserve_input(const Layout& layout, std::size_t rows) {
  const PackedInput input = backend_.input_for(layout);
  packed_input_.reserve<std::byte>(rows * input.token_bytes());
  return input;
}

PackedInput Program::placed(PackedInput input, int first_row, int rows) const {
  input.tokens = rows;
  input.data = packed_input_.as<std::byte>() + (first_row * input.token_bytes());
  return input;
}

void Program::linear(View out, View x, const Matrix& matrix, const float* bias) {
  const Axis axis = axis_of(x);
  const PackedInput unplaced = reserve_input(matrix.layout, most_rows(axis));
  const auto input_for = [=, this](const Step& step) {
    return placed(unplaced, 0, count_of(axis, step));
  };
  for_each_row(x, [=, this](const Step& step, int row) {
    kernels_.pack_input(rows(x, step)[row], matrix.layout, input_for(step), row);
  });
  matrices_.push_back(matrix);
  stages_.back().last = [=, this, next = matrices_.size()](const Step& step) {
    const Matrix& upcoming = matrices_[next % matrices_.size()];
    backend_.pool.read_ahead({upcoming.data, upcoming.layout.bytes()});
    const Product product{
        .matrix = matrix, .input = input_for(step), .bias = bias, .out = rows(out, step)};
    multiply(backend_, {&product, 1});
  };
}

void Program::head_linear(View out, View x, const Matrix& matrices) {
  const Axis axis = axis_of(x);
  const Layout layout = matrices.layout;
  const int heads = x.width / layout.columns;
  const PackedInput unplaced = reserve_input(layout, heads * most_rows(axis));
  const auto input_for = [=, this](const Step& step, int head) {
    const int count = count_of(axis, step);
    return placed(unplaced, head * count, count);
  };
  for_each_row(x, [=, this](const Step& step, int row) {
    const float* from = rows(x, step)[row];
    for (int head = 0; head < heads; ++head) {
      kernels_.pack_input(from + (head * layout.columns), layout, input_for(step, head), row);
    }
  });
  stages_.back().last = [=, this](const Step& step) {
    std::vector<Product> products(heads);
    for (int head = 0; head < heads; ++head) {
      products[head] = {.matrix = of_stack(matrices, head),
                        .input = input_for(step, head),
                        .out = rows(out, step).from(0, head * layout.rows)};
    }
    multiply(backend_, products);
  };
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

void Program::expert_linear(View out, View x, const Matrix& matrices, const float* biases) {
  const Layout layout = matrices.layout;
  const PackedInput unplaced = reserve_input(layout, most_rows(Axis::pairs));
  const bool is_dispatched = axis_of(x) == Axis::pairs;
  for_each_row(out, [=, this](const Step& step, int row) {
    const Routing::Group& group = routing_.group_of(row);
    kernels_.pack_input(rows(x, step)[is_dispatched ? row : routing_.token_of(row)], layout,
                        placed(unplaced, group.first_row, group.rows), row - group.first_row);
  });
  stages_.back().last = [=, this](const Step& step) {
    std::vector<Product> products;
    products.reserve(routing_.groups().size());
    for (const auto [expert, first_row, count] : routing_.groups()) {
      products.push_back({.matrix = of_stack(matrices, expert),
                          .input = placed(unplaced, first_row, count),
                          .bias = biases != nullptr ? biases + (expert * layout.rows) : nullptr,
                          .out = rows(out, step).from(first_row, 0)});
    }
    multiply(backend_, products);
  };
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
