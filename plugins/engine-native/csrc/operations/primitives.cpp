// The operations of `engine.contract.PrimitiveOps`.
#include "program.h"

namespace native {
namespace {

void apply_binary(const Kernels& kernels, Binary kind, const float* a, const float* b,
                  Broadcast broadcast, int width, float* out) {
  for (int run = 0; run < width / broadcast.run; ++run) {
    const int first = run * broadcast.run;
    kernels.binary(kind, a + first, b + (run * broadcast.stride), broadcast.repeats, broadcast.run,
                   out + first);
  }
}

}  // namespace

void Program::narrow(View out, View x, int run, int start) {
  const int runs = x.width / run;
  const int size = out.width / runs;
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    const float* from = rows(x, ubatch)[row] + start;
    float* to = rows(out, ubatch)[row];
    for (int i = 0; i < runs; ++i) std::copy_n(from + (i * run), size, to + (i * size));
  });
}

void Program::concat(View out, View a, View b, int runs) {
  const int left_size = a.width / runs;
  const int right_size = b.width / runs;
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    const float* left = rows(a, ubatch)[row];
    const float* right = rows(b, ubatch)[row];
    float* to = rows(out, ubatch)[row];
    for (int i = 0; i < runs; ++i) {
      to = std::copy_n(left + (i * left_size), left_size, to);
      to = std::copy_n(right + (i * right_size), right_size, to);
    }
  });
}

void Program::unary(View out, View x, Unary kind) {
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    kernels_.unary(kind, rows(x, ubatch)[row], out.width, rows(out, ubatch)[row]);
  });
}

void Program::binary(View out, View a, View b, Binary kind, Broadcast broadcast) {
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    apply_binary(kernels_, kind, rows(a, ubatch)[row], rows(b, ubatch)[row], broadcast, out.width,
                 rows(out, ubatch)[row]);
  });
}

void Program::binary_constant(View out, View a, const float* b, Binary kind, Broadcast broadcast) {
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    apply_binary(kernels_, kind, rows(a, ubatch)[row], b, broadcast, out.width,
                 rows(out, ubatch)[row]);
  });
}

void Program::binary_number(View out, View a, float b, Binary kind) {
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    kernels_.binary(kind, rows(a, ubatch)[row], &b, true, out.width, rows(out, ubatch)[row]);
  });
}

void Program::sum(View out, View x, int run) {
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    const float* from = rows(x, ubatch)[row];
    float* to = rows(out, ubatch)[row];
    for (int i = 0; i < out.width; ++i) to[i] = kernels_.sum(from + (i * run), run);
  });
}

void Program::softmax(View out, View x, int run) {
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    for (int first = 0; first < out.width; first += run) {
      kernels_.softmax(rows(x, ubatch)[row] + first, run, rows(out, ubatch)[row] + first);
    }
  });
}

void Program::top_k_mask(View out, View x, int run, int k) {
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    for (int first = 0; first < out.width; first += run) {
      kernels_.top_k_mask(rows(x, ubatch)[row] + first, k, run, rows(out, ubatch)[row] + first);
    }
  });
}

}  // namespace native
