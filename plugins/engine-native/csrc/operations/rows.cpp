// Lookups, norms and the elementwise operations of `engine.contract.Ops`.
#include "program.h"

namespace native {
namespace {

int index_at(Index index, const Step& step, int token) {
  return indices_of(index, step.batch)[step.first_token + token];
}

}  // namespace

void Program::embedding(View out, Index index, const FusedMatrix& matrix) {
  limit_index(index, matrix.rows());
  for_each_row(out, [=, this](const Step& step, int row) {
    read_row(matrix, index_at(index, step, row), rows(out, step)[row]);
  });
}

void Program::table_rows(View out, Index index, std::span<const float> table) {
  limit_index(index, table.size() / out.width);
  for_each_row(out, [=, this](const Step& step, int row) {
    const std::size_t source = index_at(index, step, row);
    std::copy_n(&table[source * out.width], out.width, rows(out, step)[row]);
  });
}

void Program::input_embeddings(View out) {
  input_size_ = out.width;
  for_each_row(out, [=, this](const Step& step, int row) {
    const Indices tokens = step.batch.embedding_rows;
    const auto found = std::ranges::equal_range(tokens, step.first_token + row);
    float* to = rows(out, step)[row];
    if (found.empty()) {
      std::fill_n(to, out.width, 0.0F);
    } else {
      const std::size_t source = found.begin() - tokens.begin();
      std::copy_n(&step.batch.input_embeddings[source * out.width], out.width, to);
    }
  });
}

void Program::logit_rows(View out, View x) {
  for_each_row(out, [=, this](const Step& step, int row) {
    std::copy_n(rows(x, step)[step.logit_tokens[row]], out.width, rows(out, step)[row]);
  });
}

void Program::rms_norm(View out, View x, std::span<const float> weight, float eps) {
  const int size = static_cast<int>(weight.size());
  for_each_row(out, [=, this](const Step& step, int row) {
    const float* from = rows(x, step)[row];
    float* to = rows(out, step)[row];
    for (int first = 0; first < out.width; first += size) {
      kernels_.rms_norm(from + first, weight.data(), eps, size, to + first);
    }
  });
}

void Program::layer_norm(View out, View x, const float* weight, const float* bias, float eps) {
  for_each_row(out, [=, this](const Step& step, int row) {
    kernels_.layer_norm(rows(x, step)[row], weight, bias, eps, out.width, rows(out, step)[row]);
  });
}

void Program::rope(View out, View x, View cos, View sin, int head_size) {
  for_each_row(out, [=, this](const Step& step, int row) {
    const float* from = rows(x, step)[row];
    const float* cosines = rows(cos, step)[row];
    const float* sines = rows(sin, step)[row];
    float* to = rows(out, step)[row];
    if (cos.width < head_size) std::copy_n(from, out.width, to);
    for (int first = 0; first < out.width; first += head_size) {
      kernels_.rope(from + first, cosines, sines, cos.width, to + first);
    }
  });
}

void Program::activation(View out, View x, Activation kind) {
  for_each_row(out, [=, this](const Step& step, int row) {
    kernels_.activate(kind, rows(x, step)[row], nullptr, out.width, rows(out, step)[row]);
  });
}

void Program::gated_activation(View out, View x, Activation kind) {
  for_each_row(out, [=, this](const Step& step, int row) {
    const float* gate = rows(x, step)[row];
    kernels_.activate(kind, gate, gate + out.width, out.width, rows(out, step)[row]);
  });
}

void Program::add(View out, View a, View b) {
  for_each_row(out, [=, this](const Step& step, int row) {
    kernels_.add_scaled(rows(a, step)[row], rows(b, step)[row], 1, out.width, rows(out, step)[row]);
  });
}

void Program::scale(View out, View x, float factor) {
  for_each_row(out, [=, this](const Step& step, int row) {
    kernels_.scale(rows(x, step)[row], factor, out.width, rows(out, step)[row]);
  });
}

void Program::softcap(View out, View x, float cap) {
  for_each_row(out, [=, this](const Step& step, int row) {
    kernels_.softcap(rows(x, step)[row], cap, out.width, rows(out, step)[row]);
  });
}

}  // namespace native
