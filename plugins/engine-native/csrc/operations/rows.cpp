// Lookups, norms and the elementwise operations of `engine.contract.Ops`.
#include "program.h"

namespace native {
namespace {

int index_at(Index index, const MicroBatch& ubatch, int token) {
  return indices_of(index, ubatch.batch)[ubatch.first_token + token];
}

}  // namespace

void Program::embedding(View out, Index index, const FusedMatrix& matrix) {
  limit_index(index, matrix.rows());
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    read_row(matrix, index_at(index, ubatch, row), rows(out, ubatch)[row]);
  });
}

void Program::table_rows(View out, Index index, std::span<const float> table) {
  limit_index(index, table.size() / out.width);
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    const std::size_t source = index_at(index, ubatch, row);
    std::copy_n(&table[source * out.width], out.width, rows(out, ubatch)[row]);
  });
}

void Program::input_embeddings(View out) {
  input_size_ = out.width;
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    const Indices tokens = ubatch.batch.embedding_rows;
    const auto found = std::ranges::equal_range(tokens, ubatch.first_token + row);
    float* to = rows(out, ubatch)[row];
    if (found.empty()) {
      std::fill_n(to, out.width, 0.0F);
    } else {
      const std::size_t source = found.begin() - tokens.begin();
      std::copy_n(&ubatch.batch.input_embeddings[source * out.width], out.width, to);
    }
  });
}

void Program::logit_rows(View out, View x) {
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    std::copy_n(rows(x, ubatch)[ubatch.logit_tokens[row]], out.width, rows(out, ubatch)[row]);
  });
}

void Program::rms_norm(View out, View x, std::span<const float> weight, float eps) {
  const int size = static_cast<int>(weight.size());
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    const float* from = rows(x, ubatch)[row];
    float* to = rows(out, ubatch)[row];
    for (int first = 0; first < out.width; first += size) {
      kernels_.rms_norm(from + first, weight.data(), eps, size, to + first);
    }
  });
}

void Program::layer_norm(View out, View x, const float* weight, const float* bias, float eps) {
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    kernels_.layer_norm(rows(x, ubatch)[row], weight, bias, eps, out.width, rows(out, ubatch)[row]);
  });
}

void Program::rope(View out, View x, View cos, View sin, int head_size) {
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    const float* from = rows(x, ubatch)[row];
    const float* cosines = rows(cos, ubatch)[row];
    const float* sines = rows(sin, ubatch)[row];
    float* to = rows(out, ubatch)[row];
    if (cos.width < head_size) std::copy_n(from, out.width, to);
    for (int first = 0; first < out.width; first += head_size) {
      kernels_.rope(from + first, cosines, sines, cos.width, to + first);
    }
  });
}

void Program::activation(View out, View x, Activation kind) {
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    kernels_.activate(kind, rows(x, ubatch)[row], nullptr, out.width, rows(out, ubatch)[row]);
  });
}

void Program::gated_activation(View out, View x, Activation kind) {
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    const float* gate = rows(x, ubatch)[row];
    kernels_.activate(kind, gate, gate + out.width, out.width, rows(out, ubatch)[row]);
  });
}

void Program::add(View out, View a, View b) {
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    kernels_.add_scaled(rows(a, ubatch)[row], rows(b, ubatch)[row], 1, out.width,
                        rows(out, ubatch)[row]);
  });
}

void Program::scale(View out, View x, float factor) {
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    kernels_.scale(rows(x, ubatch)[row], factor, out.width, rows(out, ubatch)[row]);
  });
}

void Program::softcap(View out, View x, float cap) {
  for_each_row(out, [=, this](const MicroBatch& ubatch, int row) {
    kernels_.softcap(rows(x, ubatch)[row], cap, out.width, rows(out, ubatch)[row]);
  });
}

}  // namespace native
