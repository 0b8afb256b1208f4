// The module `engine_native._kernels`. Its types are in _kernels.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <unistd.h>

#include <optional>
#include <stdexcept>

#include "packing.h"
#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace native;

namespace {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Bytes = Array<const std::uint8_t>;
using Floats = Array<const float>;
using Ints = Array<const std::int32_t>;

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  // Python ends a daemon thread that asks for the GIL as the interpreter exits, by unwinding its
  // stack. Through a destructor that would abort the process, so the thread waits for the exit.
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_;
};

using ReleaseGil = nb::call_guard<WithoutGil>;

template <class T>
std::span<T> span_of(const Array<T>& array) {
  return {array.data(), array.size()};
}

void require_size(std::size_t found, std::size_t wanted) {
  if (found != wanted) throw std::invalid_argument("An array does not have the size of its shape.");
}

const float* row_of(const Floats& values, View out) {
  require_size(values.size(), out.width);
  return values.data();
}

const Kernels& kernels_named(const std::string& name) {
  const auto found = std::ranges::find(supported_kernels(), name, &Kernels::name);
  if (found == supported_kernels().end()) throw std::invalid_argument("This CPU has no " + name);
  return *found;
}

void bind_enums(nb::module_& scope) {
  nb::enum_<FloatType>(scope, "FloatType")
      .value("float32", FloatType::float32)
      .value("float16", FloatType::float16)
      .value("bfloat16", FloatType::bfloat16);
  nb::enum_<Activation>(scope, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu);
  nb::enum_<Axis>(scope, "Axis")
      .value("tokens", Axis::tokens)
      .value("logit_rows", Axis::logit_rows);
  nb::enum_<Index>(scope, "Index")
      .value("token_ids", Index::token_ids)
      .value("positions", Index::positions);
}

void bind_records(nb::module_& scope) {
  nb::class_<View>(scope, "View").def(nb::init<int, int, int>());
  nb::class_<Layout>(scope, "Layout")
      .def(nb::init<int, int, int, FloatType, int, int, bool>(), "rows"_a, "columns"_a,
           "panel_rows"_a, "type"_a, "integer_bits"_a, "group"_a, "zero_points"_a)
      .def_prop_ro("bytes", &Layout::bytes);
  nb::class_<Matrix>(scope, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, const Layout& layout, const Bytes& data, int count) {
            require_size(data.size(), count * layout.bytes());
            new (self) Matrix{.layout = layout, .data = std::as_bytes(span_of(data)).data()};
          },
          "layout"_a, "data"_a.noconvert(), "count"_a);
  nb::class_<AttentionLayer>(scope, "AttentionLayer")
      .def(nb::init<int, int, int, float, int, float, FloatType>(), "heads"_a, "kv_heads"_a,
           "head_size"_a, "scale"_a, "window"_a, "softcap"_a, "cache_type"_a)
      .def_prop_ro("block_bytes", &AttentionLayer::block_bytes);
}

void bind_backend(nb::module_& scope) {
  scope.attr("CHUNK") = kChunk;
  scope.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Kernels& kernels : supported_kernels()) names.push_back(kernels.name);
    return names;
  });
  nb::class_<Backend>(scope, "Backend")
      .def(
          "__init__",
          [](Backend* self, const std::string& isa, int threads, bool round_activations) {
            new (self) Backend(kernels_named(isa), threads, round_activations);
          },
          "isa"_a, "threads"_a, "round_activations"_a)
      .def_prop_ro("panel_rows", [](const Backend& self) { return self.kernels.panel_rows; })
      .def_prop_ro("multiplies_bfloat16",
                   [](const Backend& self) { return self.kernels.multiplies_bfloat16; })
      .def(
          "pack",
          [](Backend& self, const Bytes& source, FloatType type, const Layout& layout,
             const Array<std::uint8_t>& out) {
            require_size(source.size(),
                         std::size_t{1} * layout.rows * layout.columns * size_of(type));
            require_size(out.size(), layout.bytes());
            pack_matrix(self.pool, std::as_bytes(span_of(source)).data(), type, layout,
                        std::as_writable_bytes(span_of(out)).data());
          },
          "source"_a, "type"_a, "layout"_a, "out"_a.noconvert(), ReleaseGil());
}

// Arrays that the program keeps pointers into are never converted, since a copy would not last.
void bind_program(nb::module_& scope) {
  nb::class_<Program>(scope, "Program")
      .def(nb::init<Backend&, int>(), nb::keep_alive<1, 2>())
      .def("add_buffer", &Program::add_buffer)
      .def("add_layer", &Program::add_layer)
      .def("embedding", &Program::embedding)
      .def(
          "table_rows",
          [](Program& self, View out, Index index, const Floats& table) {
            self.table_rows(out, index, span_of(table));
          },
          "out"_a, "index"_a, "table"_a.noconvert())
      .def("logit_rows", &Program::logit_rows)
      .def(
          "linear",
          [](Program& self, View out, View x, const Matrix& matrix,
             const std::optional<Floats>& bias) {
            self.linear(out, x, matrix, bias ? row_of(*bias, out) : nullptr);
          },
          "out"_a, "x"_a, "matrix"_a, "bias"_a.noconvert().none())
      .def(
          "rms_norm",
          [](Program& self, View out, View x, const Floats& weight, float eps) {
            self.rms_norm(out, x, span_of(weight), eps);
          },
          "out"_a, "x"_a, "weight"_a.noconvert(), "eps"_a)
      .def(
          "layer_norm",
          [](Program& self, View out, View x, const Floats& weight, const Floats& bias, float eps) {
            self.layer_norm(out, x, row_of(weight, out), row_of(bias, out), eps);
          },
          "out"_a, "x"_a, "weight"_a.noconvert(), "bias"_a.noconvert(), "eps"_a)
      .def("rope", &Program::rope)
      .def("activation", &Program::activation)
      .def("gated_activation", &Program::gated_activation)
      .def("add", &Program::add)
      .def("scale", &Program::scale)
      .def("softcap", &Program::softcap)
      .def("attention", &Program::attention)
      .def("experts",
           [](Program& self, View out, View x, View router_logits, const Matrix& gate_up,
              const Matrix& down, int top_k, bool renormalize, Activation kind) {
             self.experts(out, x, router_logits,
                          {.gate_up = gate_up,
                           .down = down,
                           .count = router_logits.width,
                           .top_k = top_k,
                           .renormalize = renormalize,
                           .activation = kind});
           })
      .def(
          "set_cache",
          [](Program& self, int layer, const Array<std::uint8_t>& memory) {
            self.set_cache(layer, std::as_writable_bytes(span_of(memory)));
          },
          "layer"_a, "memory"_a.noconvert())
      .def(
          "run",
          [](Program& self, const Ints& token_ids, const Ints& positions, const Ints& logit_rows,
             const Ints& query_start, const Ints& past_lens, const Ints& block_tables) {
            self.run({.token_ids = span_of(token_ids),
                      .positions = span_of(positions),
                      .logit_rows = span_of(logit_rows),
                      .query_start = span_of(query_start),
                      .past_lens = span_of(past_lens),
                      .block_tables = span_of(block_tables)});
          },
          ReleaseGil())
      .def(
          "result",
          [](const Program& self, View view, std::size_t count) {
            const Rows rows = self.all_rows(view);
            return nb::ndarray<nb::numpy, float>(
                rows.data, {count, static_cast<std::size_t>(view.width)}, {}, {rows.stride, 1});
          },
          nb::rv_policy::reference_internal);
}

}  // namespace

NB_MODULE(_kernels, scope) {
  // A worker on a daemon thread may still hold its objects as the interpreter ends.
  nb::set_leak_warnings(false);
  bind_enums(scope);
  bind_records(scope);
  bind_backend(scope);
  bind_program(scope);
}
