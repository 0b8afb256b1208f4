#include <numeric>

#include "attention.h"
#include "testing.h"

namespace native::testing {
namespace {

using enum FloatType;

// Past one segment, and odd.
constexpr int kLength = kSegmentTokens + kBlockTokens + 3;
constexpr int kBlocks = ceil_div(kLength, kBlockTokens);

struct Text {
  std::vector<Row> q, k, v;
  Row sinks;                                 // Empty if there are none.
  std::vector<std::int32_t> attention_ends;  // Likewise.
};

// Values that every type of cache holds exactly.
std::vector<Row> coarse_rows(int width) {
  std::vector<Row> rows = random_rows(kLength, width);
  for (Row& row : rows) {
    for (float& value : row) value = std::round(value * 16) / 16;
  }
  return rows;
}

// The text in steps that end at `ends`, on scattered blocks that start out full of NaN.
Row attended(Backend& backend, const AttentionLayer& layer, const Text& text,
             const std::vector<int>& ends) {
  std::vector<std::byte> cache(kBlocks * layer.block_bytes(), std::byte{0xff});
  const PagedLayer paged{.layer = layer, .cache = cache};
  std::vector<std::int32_t> table(kBlocks);
  std::iota(table.rbegin(), table.rend(), 0);
  const int width = layer.heads * layer.head_size;
  Row queries = flattened(text.q);
  const int out_width = layer.heads * layer.value_size();
  Row out(kLength * out_width);
  Scratch partials;
  std::int32_t past = 0;
  for (const int end : ends) {
    SingleSequence sequence{.ids = arange(end - past), .past = past, .block_table = table};
    // Blocks before the window are freed. This one is far outside the cache.
    const int freed = layer.window != 0 ? (past + 1 - layer.window) / kBlockTokens : 0;
    std::fill_n(sequence.block_table.begin(), std::max(0, freed), 1 << 30);
    Batch batch = sequence.batch();
    if (!text.attention_ends.empty())
      batch.attention_ends = Indices(text.attention_ends).subspan(past, end - past);
    const MicroBatch ubatch(batch, 0, end - past);
    // Backwards, since threads write tokens in any order.
    for (int at = end - 1; at >= past; --at) {
      write_kv(backend.kernels, paged, ubatch, at - past, text.k[at].data(), text.v[at].data());
    }
    attend(backend, paged, ubatch, {.data = &queries[past * width], .stride = width},
           text.sinks.empty() ? nullptr : text.sinks.data(),
           {.data = &out[past * out_width], .stride = out_width}, partials);
    past = end;
  }
  return out;
}

Row expected(const AttentionLayer& layer, const Text& text) {
  const auto head_of = [&](const std::vector<Row>& rows, int head) {
    std::vector<Row> part;
    for (const Row& row : rows) {
      const auto first = row.begin() + (head * layer.head_size);
      part.emplace_back(first, first + layer.head_size);
    }
    return part;
  };
  std::vector<Row> out(kLength * layer.heads);
  for (int head = 0; head < layer.heads; ++head) {
    const int kv_head = head / (layer.heads / layer.kv_heads);
    const auto q = head_of(text.q, head);
    const auto k = head_of(text.k, kv_head);
    const auto v = layer.is_latent() ? k : head_of(text.v, kv_head);
    const float sink = text.sinks.empty() ? -INFINITY : text.sinks[head];
    for (int at = 0; at < kLength; ++at) {
      const int end = layer.bidirectional ? text.attention_ends[at] : 0;
      out[(at * layer.heads) + head] = reference::attention(layer, q[at], k, v, at, sink, end);
    }
  }
  return flattened(out);
}

// In one step on one thread, and in those `steps` on several.
void check(const Kernels& kernels, AttentionLayer layer, const std::vector<int>& steps,
           const std::vector<std::int32_t>& attention_ends = {}) {
  const Text text{.q = coarse_rows(layer.heads * layer.head_size),
                  .k = coarse_rows(layer.kv_heads * layer.head_size),
                  .v = coarse_rows(layer.kv_heads * layer.head_size),
                  .sinks = random_row(layer.kv_heads == 2 ? layer.heads : 0, 3),
                  .attention_ends = attention_ends};
  const Row wanted = expected(layer, text);
  for (const FloatType type : {float32, float16, bfloat16}) {
    layer.cache_type = type;
    const std::string what = "attention with " + std::to_string(layer.heads) + " heads";
    Backend alone(kernels, 1, true);
    const Row whole = attended(alone, layer, text, {kLength});
    const bool rounds = type == bfloat16 && kernels.multiplies_bfloat16;
    expect_near(whole, wanted, rounds ? 8e-3 : 2e-5, what);
    Backend shared(kernels, 3, true);
    expect(attended(shared, layer, text, steps) == whole, what + " depends on the steps");
  }
}

}  // namespace

void test_attention(const Kernels& kernels) {
  for (const AttentionLayer& layer : std::initializer_list<AttentionLayer>{
           {.heads = 3, .kv_heads = 1, .head_size = 35, .scale = 0.3F},
           {.heads = 2, .kv_heads = 2, .head_size = 6, .scale = 9, .window = 37},
           {.heads = 11, .kv_heads = 1, .head_size = 3, .scale = 1, .window = 1},
           {.heads = 1, .kv_heads = 1, .head_size = 32, .scale = 1, .softcap = 1.5F},
           {.heads = 1, .kv_heads = 1, .head_size = 512, .scale = 0.05F, .window = 70},
           {.heads = 5, .kv_heads = 1, .head_size = 75, .scale = 0.2F, .latent_size = 41},
           {.heads = 2,
            .kv_heads = 2,
            .head_size = 9,
            .scale = 1,
            .window = 40,
            .latent_size = 9}}) {
    // The last steps are short enough to be split among the threads.
    check(kernels, layer, {1, 2, 5, 31, 32, 33, 250, 259, 260, 262, kLength - 1, kLength});
  }
}

void test_bidirectional_attention(const Kernels& kernels) {
  // Text with images, one of them across two segments.
  std::vector<std::int32_t> images(kLength);
  std::iota(images.begin(), images.end(), 1);
  for (const auto& [first, end] : {std::pair{3, 70}, {70, 73}, {251, 262}}) {
    std::fill(images.begin() + first, images.begin() + end, end);
  }
  for (const AttentionLayer& layer : std::initializer_list<AttentionLayer>{
           {.heads = 2, .kv_heads = 2, .head_size = 32, .scale = 0.3F, .bidirectional = true},
           {.heads = 3, .kv_heads = 1, .head_size = 7, .window = 37, .bidirectional = true},
           {.heads = 1, .kv_heads = 1, .head_size = 9, .latent_size = 5, .bidirectional = true},
           {.heads = 1, .kv_heads = 1, .head_size = 5}}) {
    check(kernels, layer, {1, 3, 70, 73, 251, 262, kLength}, images);
    check(kernels, layer, {kLength}, std::vector<std::int32_t>(kLength, kLength));
  }
}

}  // namespace native::testing
