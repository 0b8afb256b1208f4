// What each instruction set provides. Kernels know nothing of threads or models.
//
// A token's result never depends on the other tokens of a call, down to the last bit. The one
// exception is a value that is not finite, which may turn earlier tokens of its own sequence into
// NaN.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "matrix.h"

namespace native {

enum class Activation : std::uint8_t { silu, gelu, gelu_tanh, relu };
enum class Unary : std::uint8_t { sigmoid, softplus, exp, log, rsqrt };
enum class Binary : std::uint8_t { add, multiply, divide, minimum, maximum };
enum class Recurrence : std::uint8_t { gated_delta_rule, selective_scan };

// What activations are converted to for a matrix product.
enum class InputType : std::uint8_t { float32, bfloat16, int8, int8_halves, int8_bounded };

// A chunk of one token's activations or, with `int8_halves`, half of one. One or two such blocks
// are a group, which shares a scale.
template <int kColumns>
struct Int8Block {
  std::int8_t levels[kColumns];
  // The rest is set in a group's first block.
  float scale;
  // The accumulator's initial value, which cancels the weights' zero level.
  std::int32_t start;
  // The sum of the group's values, for the weights' zero points or offsets.
  float sum;
};

constexpr int chunk_bytes(InputType type) {
  if (type == InputType::int8 || type == InputType::int8_bounded) return sizeof(Int8Block<kChunk>);
  if (type == InputType::int8_halves) return 2 * sizeof(Int8Block<kHalfChunk>);
  return type == InputType::float32 ? 4 * kChunk : 2 * kChunk;
}

// With InputType::int8_bounded, the products of 8-bit weights in two neighbouring columns, and in
// the two that are this many columns later, accumulate in 16 bits. With weights of up to 255, the
// positive levels of those four activations may then add up to 128, and so may the negative ones.
// Their scale is chosen to ensure that. It costs up to two bits, and saves a third of the time.
constexpr int kPairDistance = 8;
// Rounding adds up to a half to each of the four.
constexpr int kMaxSummedLevels = 126;

// No instruction set has larger tiles.
constexpr int kMaxTileTokens = 16;

// Activations as the left factor of a product. Tokens are taken in tiles, as many as the registers
// hold sums for, and a tile is laid out as `[chunk][token][kChunk columns]`.
struct PackedInput {
  InputType type = InputType::float32;
  int tile_tokens = 0;
  int chunks = 0;
  int tokens = 0;
  std::byte* data = nullptr;
  // For a permuted matrix: the value that goes into each column.
  const std::int32_t* order = nullptr;

  bool is_integer() const { return type != InputType::float32 && type != InputType::bfloat16; }
  std::size_t token_bytes() const { return static_cast<std::size_t>(chunks) * chunk_bytes(type); }
  int tokens_in_tile(int first) const { return std::min(tile_tokens, tokens - first); }
  std::byte* tile(int first) const { return data + (first * token_bytes()); }

  // Tokens `first` to `end`, where `first` begins a tile, and `end` does or is the last.
  PackedInput slice(int first, int end) const {
    PackedInput part = *this;
    part.tokens = end - first;
    part.data = tile(first);
    return part;
  }
};

// What `multiply_panel` needs for a quantized panel: space for its scales and offsets, and for its
// weights unless the input is of integers.
inline std::size_t scratch_floats(const Layout& layout, const PackedInput& input) {
  if (!layout.quantized()) return 0;
  const std::size_t weights = input.is_integer() ? 0 : layout.padded_columns();
  return ((2 * layout.groups()) + weights) * layout.panel_rows;
}

// Rows of floats, one for each token.
struct Rows {
  float* data = nullptr;
  std::ptrdiff_t stride = 0;

  float* operator[](int row) const { return data + (row * stride); }
  Rows from(int row, int column) const { return {.data = (*this)[row] + column, .stride = stride}; }
};

// An odd number of cache lines, so that a column's values do not all fall into one set of a cache.
constexpr int row_stride(int width) { return 16 * (ceil_div(width, 16) | 1); }

// The KV cache's block: each head's keys, and then its values, both as panels of floats. Keys have
// a row for each token, and values a row for each channel. A latent layer has only the keys.
constexpr int kBlockTokens = kChunk;
// Attention takes the softmax over this many positions at a time, and merges the results.
constexpr int kSegmentBlocks = 8;
constexpr int kSegmentTokens = kSegmentBlocks * kBlockTokens;

struct AttentionLayer {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float scale = 1;
  int window = 0;     // 0 if there is none.
  float softcap = 0;  // Likewise.
  FloatType cache_type = FloatType::float32;
  // If not 0, a value is the first so many channels of its key.
  int latent_size = 0;
  // Whether a query sees up to its entry of `Batch::attention_ends`.
  bool bidirectional = false;

  bool is_latent() const { return latent_size != 0; }
  int value_size() const { return is_latent() ? latent_size : head_size; }
  int padded_head_size() const { return round_up(head_size, kChunk); }
  int padded_value_size() const { return round_up(value_size(), kChunk); }

  // Sizes for one head in one block.
  std::size_t channel_bytes() const { return std::size_t{kBlockTokens} * size_of(cache_type); }
  std::size_t keys_bytes() const { return channel_bytes() * padded_head_size(); }
  std::size_t values_bytes() const { return channel_bytes() * padded_value_size(); }
  std::size_t head_bytes() const { return keys_bytes() + (is_latent() ? 0 : values_bytes()); }
  std::size_t block_bytes() const { return head_bytes() * kv_heads; }

  // A partial softmax: the weighted sum of values, then the largest score and the weights' sum.
  int partial_floats() const { return padded_value_size() + 16; }
  int largest_index() const { return padded_value_size(); }
  int sum_index() const { return padded_value_size() + 1; }
};

// One KV head of one sequence.
struct PagedHead {
  std::byte* start;  // The head's address in block 0.
  std::size_t block_bytes;
  std::span<const std::int32_t> block_table;

  std::byte* block(int index) const { return start + (block_table[index] * block_bytes); }
};

// The positions that a query attends to.
struct Visible {
  int first;
  int end;
};

constexpr int kStripColumns = 32;

// Some value channels of one head's recurrent state, as `[key_size][kStripColumns]`.
struct StateStrip {
  const float* before;
  float* after;  // It may be the same.
  int key_size;
  int columns;  // The rest is padding, and stays zero.
};

// For each token: `S *= exp(log_decay); S += outer(k, rate * v)`, and the result is `q @ S`.
// The delta rule takes `v - k @ S` for `v`.
struct RecurrenceInputs {
  Rows q;
  Rows k;
  Rows v;
  Rows log_decay;
  Rows rate;
};

struct Kernels {
  std::string name;
  int panel_rows = 0;
  int float_tile_tokens = 0;
  int integer_tile_tokens = 0;
  // Whether it takes InputType::bfloat16, which goes with bfloat16 weights, keys and values.
  bool multiplies_bfloat16 = false;
  // Whether it takes InputType::int8_bounded, which goes with 8-bit codes.
  bool accumulates_in_int16 = false;

  // Writes one token of `input`. `layout` is that of the matrix which it is for.
  void (*pack_input)(const float* values, const Layout& layout, const PackedInput& input,
                     int token) = nullptr;
  // `out = input @ panel.T + bias`, where `out` and `bias` start at the matrix's first row.
  // `scratch` holds `scratch_floats`.
  void (*multiply_panel)(const Matrix& matrix, int panel, const PackedInput& input,
                         const float* bias, Rows out, float* scratch) = nullptr;
  // `out[row] += x[row] @ matrix.T` for each of the rows, in the columns of those panels.
  void (*add_lora_product)(const LoraPanels& matrix, int first_panel, int end_panel,
                           std::span<const int> rows, Rows x, Rows out) = nullptr;

  // `is_last` says that the next position is not being written.
  void (*write_kv)(const AttentionLayer& layer, const PagedHead& head, int position, bool is_last,
                   const float* key, const float* value) = nullptr;
  // One block of a latent layer's keys, as a block of values.
  void (*keys_to_values)(const AttentionLayer& layer, const std::byte* keys,
                         std::byte* values) = nullptr;
  // A partial softmax over one segment, for each query of one tile. For a latent layer,
  // `latent_values` holds the segment's blocks of values end to end.
  void (*attend_segment)(const AttentionLayer& layer, const PagedHead& head, int segment,
                         const std::byte* latent_values, const PackedInput& queries,
                         const Visible* visible, Rows partials) = nullptr;
  void (*merge_partial)(const AttentionLayer& layer, const float* partial, float* total) = nullptr;

  // `inputs` and `out` start at the strip's own head and columns.
  void (*recur)(Recurrence kind, const StateStrip& strip, const RecurrenceInputs& inputs,
                int tokens, Rows out) = nullptr;

  // These work on one row of `size` floats. `out` may be an input.
  void (*rms_norm)(const float* x, const float* weight, float eps, int size, float* out) = nullptr;
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float eps, int size,
                     float* out) = nullptr;
  void (*rope)(const float* x, const float* cos, const float* sin, int size, float* out) = nullptr;
  // Multiplied by `up`, unless that is null.
  void (*activate)(Activation kind, const float* x, const float* up, int size,
                   float* out) = nullptr;
  // `a + b * factor`
  void (*add_scaled)(const float* a, const float* b, float factor, int size, float* out) = nullptr;
  // `a * b + c`, where `c` may be null.
  void (*multiply_add)(const float* a, const float* b, const float* c, int size,
                       float* out) = nullptr;
  void (*scale)(const float* x, float factor, int size, float* out) = nullptr;
  void (*softcap)(const float* x, float cap, int size, float* out) = nullptr;
  void (*unary)(Unary kind, const float* x, int size, float* out) = nullptr;
  // With `repeat_b`, `b` is a single value.
  void (*binary)(Binary kind, const float* a, const float* b, bool repeat_b, int size,
                 float* out) = nullptr;
  float (*sum)(const float* x, int size) = nullptr;
  void (*softmax)(const float* x, int size, float* out) = nullptr;
  // Here `out` may not be `x`. NaN counts as the largest value.
  void (*top_k_mask)(const float* x, int k, int size, float* out) = nullptr;

  // An input for that matrix, with no memory yet. `round` allows less than float32.
  PackedInput input_for(const Layout& layout, bool round) const {
    PackedInput input{.tile_tokens = float_tile_tokens, .chunks = layout.padded_columns() / kChunk};
    if (!round || layout.codes == Codes::e4m3) return input;
    if (layout.quantized()) {
      input.type = layout.input_group() == kHalfChunk ? InputType::int8_halves : InputType::int8;
      input.tile_tokens = integer_tile_tokens;
    } else if (layout.type == FloatType::bfloat16 && multiplies_bfloat16) {
      input.type = InputType::bfloat16;
    }
    return input;
  }
};

// The kernels that this CPU can run, the fastest first.
const std::vector<Kernels>& supported_kernels();

}  // namespace native
