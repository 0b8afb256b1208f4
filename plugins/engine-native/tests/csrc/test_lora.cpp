#include <cmath>

#include "program.h"
#include "testing.h"

namespace native::testing {
namespace {

using enum FloatType;

constexpr int kInputs = 1031;  // Odd, and enough for a task to be one panel.
constexpr int kOutputs[] = {37, 5, 600};
constexpr int kWidth = 37 + 5 + 600;
constexpr int kVocabulary = 7;
constexpr int kSlots = 4;

// Values that every type holds exactly.
std::vector<Row> coarse_rows(int count, int width) {
  std::vector<Row> rows = random_rows(count, width);
  for (Row& row : rows) {
    for (float& value : row) value = std::round(value * 16) / 128;
  }
  return rows;
}

struct Adapter {
  explicit Adapter(const std::vector<int>& ranks) {
    for (std::size_t part = 0; part < ranks.size(); ++part) {
      a.push_back(coarse_rows(ranks[part], kInputs));
      b.push_back(coarse_rows(kOutputs[part], ranks[part]));
    }
  }

  void load_into(LoraTarget& target, Backend& backend, int slot) const {
    std::vector<Row> flat;
    std::vector<LoraMatrices> parts(a.size());
    for (std::size_t part = 0; part < a.size(); ++part) {
      parts[part] = {.rank = static_cast<int>(a[part].size()),
                     .a = flat.emplace_back(flattened(a[part])).data(),
                     .b = flat.emplace_back(flattened(b[part])).data()};
    }
    target.load(backend, slot, parts);
  }

  Row added(const Row& y, const Row& x) const {
    Row change;
    for (std::size_t part = 0; part < a.size(); ++part) {
      const Row own = reference::lora(x, a[part], b[part]);
      change.insert(change.end(), own.begin(), own.end());
    }
    change.resize(kWidth);
    return reference::generate(kWidth, [&](std::size_t i) { return y[i] + change[i]; });
  }

  std::vector<std::vector<Row>> a, b;
};

// A token's `x` and `y` come from tables. The adapter is added once on all tokens, in place, and
// once more on the logit rows, into another buffer.
struct Model {
  Model(const Kernels& kernels, int threads, FloatType type, const Row& xs, const Row& ys)
      : backend(kernels, threads, true),
        target(kInputs, {std::begin(kOutputs), std::end(kOutputs)}, type, kSlots),
        program(backend, 400, 0) {
    int count = 0;
    const auto buffer = [&](int width, Axis axis) {
      program.add_buffer(width, axis);
      return View{.buffer = count++, .width = width};
    };
    const View x = buffer(kInputs, Axis::tokens);
    const View y = buffer(kWidth, Axis::tokens);
    const View last_x = buffer(kInputs, Axis::logit_rows);
    const View last_y = buffer(kWidth, Axis::logit_rows);
    result = buffer(kWidth, Axis::logit_rows);
    program.table_rows(x, Index::token_ids, xs);
    program.table_rows(y, Index::token_ids, ys);
    program.add_lora(y, y, x, target);
    program.logit_rows(last_x, x);
    program.logit_rows(last_y, y);
    program.add_lora(result, last_y, last_x, target);
  }

  // Token `i` has the id `i % kVocabulary`, and every third is a logit row.
  std::vector<Row> run(const std::vector<std::int32_t>& query_start,
                       const std::vector<std::int32_t>& slots) {
    std::vector<std::int32_t> ids;
    std::vector<std::int32_t> rows;
    for (int token = 0; token < query_start.back(); ++token) {
      ids.push_back(token % kVocabulary);
      if (token % 3 == 0) rows.push_back(token);
    }
    const std::vector<std::int32_t> past(slots.size());
    program.run({.token_ids = ids,
                 .positions = ids,
                 .rope_positions = ids,
                 .logit_rows = rows,
                 .query_start = query_start,
                 .past_lens = past,
                 .block_tables = {},
                 .read_slots = {},
                 .write_slots = {},
                 .lora_slots = slots});
    std::vector<Row> found(rows.size());
    for (int row = 0; row < std::ssize(rows); ++row) {
      found[row].assign(program.all_rows(result)[row], program.all_rows(result)[row] + kWidth);
    }
    return found;
  }

  Backend backend;
  LoraTarget target;
  Program program;
  View result;
};

}  // namespace

void test_lora(const Kernels& kernels) {
  const std::vector<Row> xs = random_rows(kVocabulary, kInputs);
  const std::vector<Row> ys = random_rows(kVocabulary, kWidth);
  const Row x_table = flattened(xs);
  const Row y_table = flattened(ys);
  const Adapter adapters[kSlots] = {Adapter({}), Adapter({3, 0, 35}), Adapter({0, 1, 0}),
                                    Adapter({})};
  // More tokens than run at a time.
  const std::vector<std::int32_t> query_start{0, 1, 31, 120, 250, 280, 283, 290};
  const std::vector<std::int32_t> slots{1, 2, 0, 3, 1, 2, 1};

  for (const FloatType type : {float32, float16, bfloat16}) {
    Model model(kernels, 3, type, x_table, y_table);
    Model alone(kernels, 1, type, x_table, y_table);
    for (int slot = 1; slot < kSlots; ++slot) {
      adapters[1].load_into(model.target, model.backend, slot);  // To be replaced.
      adapters[slot].load_into(model.target, model.backend, slot);
      adapters[slot].load_into(alone.target, alone.backend, slot);
    }
    const std::vector<Row> found = model.run(query_start, slots);
    for (std::size_t index = 0; index < slots.size(); ++index) {
      const Adapter& adapter = adapters[slots[index]];
      // Its rows have the ids 0, 3, 6 and so on, which repeat as the batch's do.
      const std::vector<Row> own = alone.run({0, 3 * kVocabulary}, {slots[index]});
      for (int row = ceil_div(query_start[index], 3); 3 * row < query_start[index + 1]; ++row) {
        expect(found[row] == own[row % kVocabulary], "LoRA depends on the batch");
      }
      const int id = 3 * static_cast<int>(index) % kVocabulary;
      expect_near(own[index], adapter.added(adapter.added(ys[id], xs[id]), xs[id]), 5e-5, "LoRA");
    }
    for (const int slot : {-1, kSlots}) {
      expect_refused([&] { model.run({0, 1}, {slot}); }, "a LoRA slot that does not exist");
    }
  }
}

}  // namespace native::testing
