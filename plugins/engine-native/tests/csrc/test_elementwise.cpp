#include <cmath>
#include <limits>

#include "testing.h"

namespace native::testing {
namespace {

constexpr double kTolerance = 3e-6;

void check_activations(const Kernels& kernels, const Row& x, const Row& up) {
  const int size = static_cast<int>(x.size());
  for (const Activation kind :
       {Activation::silu, Activation::gelu, Activation::gelu_tanh, Activation::relu}) {
    Row out(size);
    const auto plain = [&](std::size_t i) { return reference::activate(kind, x[i]); };
    kernels.activate(kind, x.data(), nullptr, size, out.data());
    expect_near(out, reference::generate(size, plain), kTolerance, "activation");
    kernels.activate(kind, x.data(), up.data(), size, out.data());
    expect_near(out, reference::generate(size, [&](std::size_t i) { return plain(i) * up[i]; }),
                kTolerance, "gated activation");

    const float nan = std::numeric_limits<float>::quiet_NaN();
    kernels.activate(kind, &nan, nullptr, 1, out.data());
    expect(std::isnan(out[0]), "an activation keeps NaN");
  }
}

}  // namespace

void test_elementwise(const Kernels& kernels) {
  for (const int size : {1, 2, 7, 16, 33, 70, 577}) {
    const Row x = random_row(size, 3);
    const Row a = random_row(size);
    const Row b = random_row(size);
    Row out(size);
    kernels.rms_norm(x.data(), a.data(), 0.25F, size, out.data());
    expect_near(out, reference::rms_norm(x, a, 0.25), kTolerance, "rms_norm");
    kernels.layer_norm(x.data(), a.data(), b.data(), 0.25F, size, out.data());
    expect_near(out, reference::layer_norm(x, a, b, 0.25), kTolerance, "layer_norm");
    kernels.add_scaled(a.data(), b.data(), -1.5F, size, out.data());
    expect_near(out, reference::generate(size, [&](std::size_t i) { return a[i] - (1.5 * b[i]); }),
                kTolerance, "add_scaled");
    kernels.scale(a.data(), 0.5F, size, out.data());
    expect(out == reference::generate(size, [&](std::size_t i) { return a[i] / 2; }), "scale");
    kernels.softcap(x.data(), 2.5F, size, out.data());
    const auto capped = [&](std::size_t i) { return reference::softcap(x[i], 2.5); };
    expect_near(out, reference::generate(size, capped), kTolerance, "softcap");
    if (size % 2 == 0) {
      kernels.rope(x.data(), a.data(), b.data(), size, out.data());
      expect_near(out, reference::rope(x, a, b), kTolerance, "rope");
    }
    check_activations(kernels, x, a);
  }
  check_activations(kernels, {-1e12F, -1e4F, -100, -88, 0, 1e-30F, 88, 100, 1e4F, 1e12F},
                    Row(10, 1));
}

void test_float_types(const Kernels& /*kernels*/) {
  bool returns = true;
  bool ties_to_even = true;
  for (std::uint16_t bits = 0; bits < 0x7bff; ++bits) {
    const float value = from_float16(bits);
    returns = returns && to_float16(value) == bits && to_float16(-value) == (bits | 0x8000) &&
              to_bfloat16(from_bfloat16(bits)) == bits;
    const float halfway = (value + from_float16(bits + 1)) / 2;
    ties_to_even = ties_to_even && to_float16(halfway) == bits + (bits & 1);
  }
  expect(returns, "a 16-bit float survives widening");
  expect(ties_to_even, "float16 rounds ties to even");
  expect(from_float16(0x3c00) == 1 && from_float16(1) == 0x1p-24F, "float16's values");
  expect(to_float16(65519) == 0x7bff && to_float16(65520) == 0x7c00, "float16's range");
  expect(std::isinf(from_float16(0x7c00)), "float16's infinity");
  expect(to_bfloat16(1.00390625F) == 0x3f80 && to_bfloat16(1.01171875F) == 0x3f82,
         "bfloat16 rounds ties to even");
  const auto nan = std::bit_cast<float>(0x7fffffffU);
  expect(std::isnan(from_float16(to_float16(nan))) && std::isnan(from_bfloat16(to_bfloat16(nan))),
         "NaN stays NaN");
}

}  // namespace native::testing
