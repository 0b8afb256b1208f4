#include "lora.h"

#include <cstring>
#include <utility>

namespace native {
namespace {

// The fewest weights that make a task worth handing to a thread.
constexpr int kTaskWeights = 16 << 10;

// Some panels of a product, for the rows of one group. It adds to `out`.
struct Task {
  const LoraPanels* matrix;
  int first_panel;
  int end_panel;
  const LoraGroup* group;
  Rows x;
  Rows out;
};

void add_tasks(std::vector<Task>& tasks, const LoraPanels& matrix, const LoraGroup& group, Rows x,
               Rows out) {
  const int panels_per_task = ceil_div(kTaskWeights, matrix.columns * matrix.panel_rows);
  for (int first = 0; first < matrix.panels(); first += panels_per_task) {
    tasks.push_back({.matrix = &matrix,
                     .first_panel = first,
                     .end_panel = std::min(matrix.panels(), first + panels_per_task),
                     .group = &group,
                     .x = x,
                     .out = out});
  }
}

void run(Backend& backend, const std::vector<Task>& tasks) {
  backend.pool.run(static_cast<int>(tasks.size()), [&](int index, int /*thread*/) {
    const Task& task = tasks[index];
    backend.kernels.add_lora_product(*task.matrix, task.first_panel, task.end_panel,
                                     task.group->rows, task.x, task.out);
  });
}

// `values` are `count` rows, which become the matrix's from `first` on.
void write_rows(const LoraPanels& matrix, int first, int count, const float* values) {
  for (int row = first; row < first + count; ++row) {
    std::byte* panel = matrix.panel(row / matrix.panel_rows);
    const int lane = row % matrix.panel_rows;
    for (int column = 0; column < matrix.columns; ++column) {
      store_float(panel + float_offset(matrix.type, matrix.panel_rows, lane, column), matrix.type,
                  *values++);
    }
  }
}

}  // namespace

LoraTarget::LoraTarget(int inputs, std::vector<int> outputs, FloatType type, int slots)
    : inputs_(inputs), outputs_(std::move(outputs)), type_(type), adapters_(slots) {}

void LoraTarget::load(Backend& backend, int slot, std::span<const LoraMatrices> parts) {
  const auto shaped = [&](int rows, int columns) {
    return LoraPanels{
        .rows = rows, .columns = columns, .panel_rows = backend.kernels.panel_rows, .type = type_};
  };
  Adapter& adapter = adapters_.at(slot) = Adapter{};
  adapter.a = shaped(0, inputs_);
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    adapter.a.rows += parts[i].rank;
    bytes += shaped(outputs_[i], parts[i].rank).bytes();
  }
  if (adapter.a.rows == 0) return;
  bytes += adapter.a.bytes();
  adapter.a.data = adapter.memory.reserve<std::byte>(bytes);
  std::memset(adapter.a.data, 0, bytes);

  std::byte* next = adapter.a.data + adapter.a.bytes();
  Part part{};
  for (std::size_t i = 0; i < parts.size(); ++i) {
    part.b = shaped(outputs_[i], parts[i].rank);
    part.b.data = next;
    write_rows(adapter.a, part.first_rank, parts[i].rank, parts[i].a);
    write_rows(part.b, 0, part.b.rows, parts[i].b);
    if (parts[i].rank != 0) adapter.parts.push_back(part);
    next += part.b.bytes();
    part.first_rank += parts[i].rank;
    part.first_output += outputs_[i];
  }
}

void LoraTarget::add(Backend& backend, std::span<const LoraGroup> groups, Rows x, Rows y,
                     Scratch& shrunk) const {
  int ranks = 0;
  std::size_t rows = 0;
  for (const LoraGroup& group : groups) {
    ranks = std::max(ranks, adapters_[group.slot].a.rows);
    rows = std::max<std::size_t>(rows, group.rows.back() + 1);
  }
  if (ranks == 0) return;
  const int stride = row_stride(ranks);
  const Rows low{.data = shrunk.reserve<float>(rows * stride), .stride = stride};
  std::fill_n(low.data, rows * stride, 0.0F);

  std::vector<Task> tasks;
  for (const LoraGroup& group : groups) add_tasks(tasks, adapters_[group.slot].a, group, x, low);
  run(backend, tasks);
  tasks.clear();
  for (const LoraGroup& group : groups) {
    for (const Part& part : adapters_[group.slot].parts) {
      add_tasks(tasks, part.b, group, low.from(0, part.first_rank), y.from(0, part.first_output));
    }
  }
  run(backend, tasks);
}

}  // namespace native
