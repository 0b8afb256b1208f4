// The module `engine_native._kernels`. Its types are in _kernels.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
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

const float* data_or_null(const std::optional<Floats>& values) {
  return values ? values->data() : nullptr;
}

template <class T>
std::span<T> span_or_empty(const std::optional<Array<T>>& values) {
  return values ? span_of(*values) : std::span<T>{};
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
  nb::enum_<Unary>(scope, "Unary")
      .value("sigmoid", Unary::sigmoid)
      .value("softplus", Unary::softplus)
      .value("exp", Unary::exp)
      .value("log", Unary::log)
      .value("rsqrt", Unary::rsqrt);
  nb::enum_<Binary>(scope, "Binary")
      .value("add", Binary::add)
      .value("multiply", Binary::multiply)
      .value("divide", Binary::divide)
      .value("minimum", Binary::minimum)
      .value("maximum", Binary::maximum);
  nb::enum_<Recurrence>(scope, "Recurrence")
      .value("gated_delta_rule", Recurrence::gated_delta_rule)
      .value("selective_scan", Recurrence::selective_scan);
  nb::enum_<Axis>(scope, "Axis")
      .value("tokens", Axis::tokens)
      .value("logit_rows", Axis::logit_rows)
      .value("pairs", Axis::pairs);
  nb::enum_<Index>(scope, "Index")
      .value("token_ids", Index::token_ids)
      .value("positions", Index::positions)
      .value("rope_positions", Index::rope_positions);
}

void bind_records(nb::module_& scope) {
  nb::class_<View>(scope, "View").def(nb::init<int, int, int>());
  nb::class_<Broadcast>(scope, "Broadcast").def(nb::init<int, int, bool>());
  nb::class_<AttentionLayer>(scope, "AttentionLayer")
      .def(nb::init<int, int, int, float, int, float, FloatType, int, bool>(), "heads"_a,
           "kv_heads"_a, "head_size"_a, "scale"_a, "window"_a, "softcap"_a, "cache_type"_a,
           "latent_size"_a, "bidirectional"_a)
      .def_prop_ro("block_bytes", &AttentionLayer::block_bytes);
  nb::class_<ConvLayer>(scope, "ConvLayer")
      .def(nb::init<int, int>())
      .def_prop_ro("slot_floats", &ConvLayer::slot_floats);
  nb::class_<RecurrenceLayer>(scope, "RecurrenceLayer")
      .def(nb::init<Recurrence, int, int, int, int>())
      .def_prop_ro("slot_floats", &RecurrenceLayer::slot_floats);
}

void bind_matrices(nb::module_& scope) {
  nb::enum_<Codes>(scope, "Codes")
      .value("none", Codes::none)
      .value("uint4", Codes::uint4)
      .value("uint5", Codes::uint5)
      .value("uint6", Codes::uint6)
      .value("uint8", Codes::uint8)
      .value("e2m1", Codes::e2m1)
      .value("e4m3", Codes::e4m3);
  nb::enum_<ScaleType>(scope, "ScaleType")
      .value("float32", ScaleType::float32)
      .value("float16", ScaleType::float16)
      .value("bfloat16", ScaleType::bfloat16)
      .value("e4m3", ScaleType::e4m3)
      .value("e8m0", ScaleType::e8m0)
      .value("int8", ScaleType::int8);
  nb::enum_<Shift>(scope, "Shift")
      .value("symmetric", Shift::symmetric)
      .value("zero_points", Shift::zero_points)
      .value("offsets", Shift::offsets);
  nb::class_<Layout>(scope, "Layout")
      .def(nb::init<int, int, int, FloatType, Codes, int, ScaleType, Shift, int, bool>(), "rows"_a,
           "columns"_a, "panel_rows"_a, "type"_a = FloatType::float32, "codes"_a = Codes::none,
           "group"_a = kChunk, "scale_type"_a = ScaleType::float32, "shift"_a = Shift::symmetric,
           "super_group"_a = 0, "permuted"_a = false)
      .def_prop_ro("bytes", &Layout::bytes)
      .def_prop_ro("order_bytes", &Layout::order_bytes);
  nb::class_<Matrix>(scope, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, const Layout& layout, const Bytes& data) {
            require_size(data.size(), layout.bytes());
            new (self) Matrix{.layout = layout, .data = std::as_bytes(span_of(data)).data()};
          },
          "layout"_a, "data"_a.noconvert());
  nb::class_<FusedMatrix>(scope, "FusedMatrix").def(nb::init<std::vector<Matrix>>());
}

// An array that the layout does not use is empty.
void pack_stored(Backend& backend, const Bytes& codes, const Floats& scales, const Floats& shifts,
                 const Floats& super_scales, const Floats& super_offsets, const Layout& layout,
                 const Array<std::uint8_t>& out) {
  const auto checked = [&](const auto& array, int width) {
    require_size(array.size(), static_cast<std::size_t>(layout.rows) * width);
    return width != 0 ? array.data() : nullptr;
  };
  const QuantizedRows rows{
      .codes = checked(codes, layout.groups() * layout.group),
      .scales = checked(scales, layout.groups()),
      .shifts = checked(shifts, layout.shift != Shift::symmetric ? layout.groups() : 0),
      .super_scales = checked(super_scales, layout.super_groups()),
      .super_offsets =
          checked(super_offsets, layout.shift == Shift::offsets ? layout.super_groups() : 0)};
  require_size(out.size(), layout.bytes());
  pack_quantized(backend.pool, rows, layout, std::as_writable_bytes(span_of(out)).data());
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
      .def_rw("bound_sums", &Backend::bound_sums)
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
          "source"_a, "type"_a, "layout"_a, "out"_a.noconvert(), ReleaseGil())
      .def("pack_quantized", pack_stored, "codes"_a, "scales"_a, "shifts"_a, "super_scales"_a,
           "super_offsets"_a, "layout"_a, "out"_a.noconvert(), ReleaseGil());
}

// Each part is None, or its `a` and `b`.
void load_lora(LoraTarget& target, Backend& backend, int slot,
               const std::vector<std::optional<std::pair<Floats, Floats>>>& parts) {
  if (!parts.empty()) require_size(parts.size(), target.outputs().size());
  std::vector<LoraMatrices> matrices(parts.size());
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const auto& part = parts[i];
    if (!part) continue;
    const auto& [a, b] = *part;
    const std::size_t rank = a.size() / target.inputs();
    require_size(a.size(), rank * target.inputs());
    require_size(b.size(), rank * target.outputs()[i]);
    matrices[i] = {.rank = static_cast<int>(rank), .a = a.data(), .b = b.data()};
  }
  target.load(backend, slot, matrices);
}

void bind_lora(nb::module_& scope) {
  nb::class_<LoraTarget>(scope, "LoraTarget")
      .def(nb::init<int, std::vector<int>, FloatType, int>())
      .def("load", load_lora, ReleaseGil());
}

// Arrays that the program keeps pointers into are never converted, since a copy would be freed.
void bind_operations(nb::class_<Program>& program) {
  program.def("embedding", &Program::embedding)
      .def(
          "table_rows",
          [](Program& self, View out, Index index, const Floats& table) {
            self.table_rows(out, index, span_of(table));
          },
          "out"_a, "index"_a, "table"_a.noconvert())
      .def("input_embeddings", &Program::input_embeddings)
      .def("logit_rows", &Program::logit_rows)
      .def(
          "linear",
          [](Program& self, View out, View x, const FusedMatrix& matrix,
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
      .def("narrow", &Program::narrow)
      .def("concat", &Program::concat)
      .def("unary", &Program::unary)
      .def("binary", &Program::binary)
      .def(
          "binary_constant",
          [](Program& self, View out, View a, const Floats& b, Binary kind, Broadcast broadcast) {
            self.binary_constant(out, a, b.data(), kind, broadcast);
          },
          "out"_a, "a"_a, "b"_a.noconvert(), "kind"_a, "broadcast"_a)
      .def("binary_number", &Program::binary_number)
      .def("sum", &Program::sum)
      .def("softmax", &Program::softmax)
      .def("top_k_mask", &Program::top_k_mask)
      .def("add_lora", &Program::add_lora, nb::keep_alive<1, 5>())
      .def("head_linear", &Program::head_linear)
      .def("route", &Program::route)
      .def("dispatch", &Program::dispatch)
      .def(
          "expert_linear",
          [](Program& self, View out, View x, const Stack& matrices,
             const std::optional<Floats>& biases) {
            self.expert_linear(out, x, matrices, data_or_null(biases));
          },
          "out"_a, "x"_a, "matrices"_a, "biases"_a.noconvert().none())
      .def("combine", &Program::combine)
      .def(
          "attention",
          [](Program& self, View out, View q, View k, View v, const std::optional<Floats>& sinks,
             int layer) { self.attention(out, q, k, v, data_or_null(sinks), layer); },
          "out"_a, "q"_a, "k"_a, "v"_a, "sinks"_a.noconvert().none(), "layer"_a)
      .def(
          "causal_conv",
          [](Program& self, View out, View x, const Floats& weight,
             const std::optional<Floats>& bias,
             int state) { self.causal_conv(out, x, weight.data(), data_or_null(bias), state); },
          "out"_a, "x"_a, "weight"_a.noconvert(), "bias"_a.noconvert().none(), "state"_a)
      .def("recurrence", &Program::recurrence);
}

void bind_program(nb::module_& scope) {
  nb::class_<Program> program(scope, "Program");
  bind_operations(program);
  program.def(nb::init<Backend&, int, int, int>(), nb::keep_alive<1, 2>())
      .def("add_buffer", &Program::add_buffer)
      .def("add_layer", &Program::add_layer)
      .def("add_state", &Program::add_state)
      .def(
          "set_cache",
          [](Program& self, int layer, const Array<std::uint8_t>& memory) {
            self.set_cache(layer, std::as_writable_bytes(span_of(memory)));
          },
          "layer"_a, "memory"_a.noconvert())
      .def(
          "set_slots",
          [](Program& self, int state, const Array<float>& memory) {
            self.set_slots(state, span_of(memory));
          },
          "state"_a, "memory"_a.noconvert())
      .def(
          "run",
          [](Program& self, const Ints& token_ids, const Ints& positions,
             const Ints& rope_positions, const Ints& logit_rows, const Ints& query_start,
             const Ints& past_lens, const std::vector<Ints>& block_tables,
             const std::optional<Ints>& read_slots, const std::optional<Ints>& write_slots,
             const std::optional<Ints>& attention_ends,
             const std::optional<Floats>& input_embeddings,
             const std::optional<Ints>& embedding_rows, const std::optional<Ints>& lora_slots) {
            Batch batch{.token_ids = span_of(token_ids),
                        .positions = span_of(positions),
                        .rope_positions = span_of(rope_positions),
                        .logit_rows = span_of(logit_rows),
                        .query_start = span_of(query_start),
                        .past_lens = span_of(past_lens),
                        .block_tables = {},
                        .read_slots = span_or_empty(read_slots),
                        .write_slots = span_or_empty(write_slots),
                        .attention_ends = span_or_empty(attention_ends),
                        .input_embeddings = span_or_empty(input_embeddings),
                        .embedding_rows = span_or_empty(embedding_rows),
                        .lora_slots = span_or_empty(lora_slots)};
            for (const Ints& tables : block_tables) batch.block_tables.push_back(span_of(tables));
            self.run(batch);
          },
          "token_ids"_a, "positions"_a, "rope_positions"_a, "logit_rows"_a, "query_start"_a,
          "past_lens"_a, "block_tables"_a, "read_slots"_a.none(), "write_slots"_a.none(),
          "attention_ends"_a.none(), "input_embeddings"_a.none(), "embedding_rows"_a.none(),
          "lora_slots"_a.none(), ReleaseGil())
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
  bind_matrices(scope);
  bind_backend(scope);
  bind_lora(scope);
  bind_program(scope);
}
