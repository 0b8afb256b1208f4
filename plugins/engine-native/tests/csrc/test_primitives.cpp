#include <cmath>

#include "testing.h"

namespace native::testing {
namespace {

constexpr double kTolerance = 3e-6;

void check_unary(const Kernels& kernels, Unary kind, const Row& x) {
  Row out(x.size());
  kernels.unary(kind, x.data(), static_cast<int>(x.size()), out.data());
  const auto plain = [&](std::size_t i) { return reference::unary(kind, x[i]); };
  expect_near(out, reference::generate(x.size(), plain), kTolerance, "unary");
}

void check_binary(const Kernels& kernels, Binary kind, const Row& a, const Row& b) {
  const int size = static_cast<int>(a.size());
  Row out(size);
  for (const bool repeat : {false, true}) {
    kernels.binary(kind, a.data(), b.data(), repeat, size, out.data());
    const auto plain = [&](std::size_t i) {
      return reference::binary(kind, a[i], b[repeat ? 0 : i]);
    };
    expect_near(out, reference::generate(size, plain), kTolerance, "binary");
  }
  const Row left{NAN, 1};
  const Row right{1, NAN};
  out.resize(2);
  kernels.binary(kind, left.data(), right.data(), false, 2, out.data());
  expect(std::isnan(out[0]) && std::isnan(out[1]), "binary keeps NaN");
}

void check_top_k(const Kernels& kernels, Row x) {
  const int size = static_cast<int>(x.size());
  Row out(size);
  for (const int k : {0, 1, std::min(size, 5), size}) {
    kernels.top_k_mask(x.data(), k, size, out.data());
    expect(out == reference::top_k_mask(x, k), "top_k_mask");
  }
  std::ranges::fill(x, -NAN);
  kernels.top_k_mask(x.data(), ceil_div(size, 2), size, out.data());
  expect(std::ranges::count(out, 1) == ceil_div(size, 2), "top_k_mask of NaN has k ones");
}

}  // namespace

void test_primitives(const Kernels& kernels) {
  using enum Binary;
  for (const int size : {1, 2, 7, 16, 33, 70, 257}) {
    const Row x = random_row(size, 3);
    const Row positive = reference::generate(size, [&](std::size_t i) { return std::exp(x[i]); });
    for (const Unary kind : {Unary::sigmoid, Unary::softplus, Unary::exp})
      check_unary(kernels, kind, x);
    for (const Unary kind : {Unary::log, Unary::rsqrt}) check_unary(kernels, kind, positive);
    for (const Binary kind : {add, multiply, divide, minimum, maximum}) {
      check_binary(kernels, kind, x, random_row(size));
    }
    expect_near(Row{kernels.sum(positive.data(), size)}, Row(1, reference::sum(positive)),
                kTolerance, "sum");

    // Far below the zeros that a row's last vector is filled up with, with ties and a masked value.
    Row low = reference::generate(size, [&](std::size_t i) { return std::round(x[i]) - 500; });
    if (size > 1) low[1] = -INFINITY;
    for (const Row& row : {x, low}) {
      Row out(size);
      kernels.softmax(row.data(), size, out.data());
      expect_near(out, reference::softmax(row), kTolerance, "softmax");
      check_top_k(kernels, row);
    }
  }
  for (const Unary kind : {Unary::sigmoid, Unary::softplus}) {
    check_unary(kernels, kind, {-3e38F, -100, -20, 0, 20, 100, 3e38F});
  }
}

}  // namespace native::testing
