// Attention over one segment of a paged cache. Its two products are the matrix kernels' inner loop.
#pragma once

#include <cmath>
#include <limits>

#include "kernels/tiles.h"

namespace native {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

template <FloatType kType>
void write_kv_as(const AttentionLayer& layer, std::byte* keys, int token, bool is_last,
                 const float* key, const float* value) {
  constexpr int kSize = size_of(kType);
  constexpr int kKeysPerCopy = kType == FloatType::bfloat16 ? 2 : 1;
  // Values are read in pairs of tokens, and a stale NaN times a weight of zero is still NaN.
  const bool clears_next = is_last && token % 2 == 0;
  const int head_size = layer.head_size;
  const int channels = layer.padded_head_size();
  std::byte* key_panel = keys + (token / kPanelRows * kPanelRows * channels * kSize);
  std::byte* values = keys + layer.keys_bytes();
  for (int first = 0; first < channels; first += kLanes) {
    const VectorSlice at{.first = first, .count = head_size - first};
    std::byte narrowed[kVectorBytes];
    const auto write_key = [&](int row) {
      std::byte* to = key_panel + float_offset(kType, kPanelRows, row, first);
      NATIVE_UNROLL
      for (int i = 0; i < kLanes; i += kKeysPerCopy) {
        std::memcpy(to + float_offset(kType, kPanelRows, 0, i), narrowed + (i * kSize),
                    kKeysPerCopy * kSize);
      }
    };
    narrow<kType>(at.read(key), narrowed);
    write_key(token % kPanelRows);
    if (layer.is_latent()) {
      std::memset(narrowed, 0, sizeof narrowed);
      if (clears_next) write_key((token % kPanelRows) + 1);
      continue;
    }

    narrow<kType>(at.read(value), narrowed);
    std::byte* panel = values + (first / kPanelRows * kPanelRows * kBlockTokens * kSize);
    const auto write_value = [&](int column) {
      std::byte* start = panel + float_offset(kType, kPanelRows, first % kPanelRows, column);
      NATIVE_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        std::memcpy(start + float_offset(kType, kPanelRows, i, 0), narrowed + (i * kSize), kSize);
      }
    };
    write_value(token);
    if (clears_next) {
      std::memset(narrowed, 0, sizeof narrowed);
      write_value(token + 1);
    }
  }
}

void write_kv(const AttentionLayer& layer, const PagedHead& head, int position, bool is_last,
              const float* key, const float* value) {
  with_float_product(layer.cache_type, InputType::float32, [&]<class Product>(Product) {
    write_kv_as<Product::weight>(layer, head.block(position / kBlockTokens),
                                 position % kBlockTokens, is_last, key, value);
  });
}

// The blocks of one segment that a tile of queries sees. Positions count from the first of them.
struct VisibleBlocks {
  const std::byte* keys[kSegmentBlocks];
  const std::byte* values[kSegmentBlocks];
  int count;
  int first_position;
  int end;
};

// Scores and softmax weights of a tile, each as `[block][query][position in the block]`.
struct alignas(64) TileScores {
  float scores[kSegmentBlocks * kFloatTile * kBlockTokens];
  std::byte weights[sizeof scores];
};

template <class Product, int kQueries>
__attribute__((noinline)) void score_keys(const AttentionLayer& layer, const VisibleBlocks& blocks,
                                          const std::byte* queries, float* scores) {
  const int chunks = layer.padded_head_size() / kChunk;
  for (int block = 0; block < blocks.count; ++block, scores += kQueries * kBlockTokens) {
    const std::byte* keys = blocks.keys[block];
    const bool is_last = block + 1 == blocks.count;
    Prefetcher next(blocks.keys[is_last ? 0 : block + 1], is_last ? layer.keys_bytes() : 0);
    for (int position = 0; position < kBlockTokens; position += kPanelRows) {
      Sums<kQueries> sums = {};
      for (int chunk = 0; chunk < chunks; ++chunk, keys += Product::chunk_weight_bytes) {
        const std::byte* x = queries + (chunk * kQueries * chunk_bytes(Product::input));
        multiply_floats<Product, kQueries>(sums, keys, x, kChunk / 2, next);
      }
      NATIVE_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        NATIVE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          store(scores + (q * kBlockTokens) + position + (v * kLanes), sums[q][v] * layer.scale);
        }
      }
    }
  }
}

// Turns one query's scores into weights, and stores the largest score and the weights' sum.
// `stride` is the distance in floats between its blocks.
template <InputType kInput>
void softmax(float* scores, int stride, int blocks, Visible visible, float softcap,
             std::byte* weights, float* largest_and_sum) {
  Floats largest = splat(kMinusInfinity);
  for (int block = 0; block < blocks; ++block) {
    const int first = block * kBlockTokens;
    const bool is_cut = first < visible.first || first + kBlockTokens > visible.end;
    NATIVE_UNROLL
    for (int v = 0; v < kChunkVectors; ++v) {
      float* at = scores + (block * stride) + (v * kLanes);
      auto score = load<Floats>(at);
      if (softcap != 0) store(at, score = softcap * tanh(score * (1 / softcap)));
      if (is_cut) {
        const Ints position = lane_numbers() + first + (v * kLanes);
        score = position < visible.first ? splat(kMinusInfinity) : score;
        store(at, score = position < visible.end ? score : splat(kMinusInfinity));
      }
      largest = max(score, largest);
    }
  }
  // Finite, so that a query which sees nothing here gets weights of zero and not NaN.
  largest = max(reduce_max(largest), splat(std::numeric_limits<float>::lowest()));
  Floats sum{};
  for (int block = 0; block < blocks; ++block) {
    std::byte* chunk = weights + (block * stride * chunk_bytes(kInput) / kChunk);
    NATIVE_UNROLL
    for (int v = 0; v < kChunkVectors; ++v) {
      const Floats weight = exp(load<Floats>(scores + (block * stride) + (v * kLanes)) - largest);
      sum += weight;
      store_input(kInput, weight, chunk, v);
    }
  }
  largest_and_sum[0] = largest[0];
  largest_and_sum[1] = reduce_sum(sum)[0];
}

template <class Product, int kQueries>
__attribute__((noinline)) void accumulate_values(const AttentionLayer& layer,
                                                 const VisibleBlocks& blocks,
                                                 const std::byte* weights, Rows out) {
  std::size_t offset = 0;
  for (int channel = 0; channel < layer.padded_value_size(); channel += kPanelRows) {
    Sums<kQueries> sums = {};
    for (int block = 0; block < blocks.count; ++block) {
      const int tokens = std::min(kBlockTokens, blocks.end - (block * kBlockTokens));
      const std::byte* x = weights + (block * kQueries * chunk_bytes(Product::input));
      const bool is_last = block + 1 == blocks.count;
      Prefetcher next(blocks.values[is_last ? 0 : block + 1],
                      is_last ? offset + Product::chunk_weight_bytes : offset);
      multiply_floats<Product, kQueries>(sums, blocks.values[block] + offset, x,
                                         ceil_div(tokens, 2), next);
    }
    NATIVE_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      NATIVE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        store(out[q] + channel + (v * kLanes), sums[q][v]);
      }
    }
    offset += Product::chunk_weight_bytes;
  }
}

void attend_segment(const AttentionLayer& layer, const PagedHead& head, int segment,
                    const std::byte* latent_values, const PackedInput& queries,
                    const Visible* visible, Rows partials) {
  const int count = queries.tokens;
  const int first_block = std::max(segment * kSegmentBlocks, visible[0].first / kBlockTokens);
  VisibleBlocks blocks;
  blocks.first_position = first_block * kBlockTokens;
  blocks.end =
      std::min((segment + 1) * kSegmentTokens, visible[count - 1].end) - blocks.first_position;
  blocks.count = std::max(0, ceil_div(blocks.end, kBlockTokens));
  for (int i = 0; i < blocks.count; ++i) {
    const int block = first_block + i;
    blocks.keys[i] = head.block(block);
    blocks.values[i] = layer.is_latent()
                           ? latent_values + (block % kSegmentBlocks * layer.values_bytes())
                           : blocks.keys[i] + layer.keys_bytes();
  }

  TileScores tile;
  with_float_product(layer.cache_type, queries.type, [&]<class Product>(Product) {
    with_constant<kFloatTile>(
        count, [&](auto n) { score_keys<Product, n>(layer, blocks, queries.data, tile.scores); });
    for (int q = 0; q < count; ++q) {
      const Visible own{.first = visible[q].first - blocks.first_position,
                        .end = visible[q].end - blocks.first_position};
      softmax<Product::input>(tile.scores + (q * kBlockTokens), count * kBlockTokens, blocks.count,
                              own, layer.softcap, tile.weights + (q * chunk_bytes(Product::input)),
                              partials[q] + layer.largest_index());
    }
    with_constant<kFloatTile>(count, [&](auto n) {
      accumulate_values<Product, n>(layer, blocks, tile.weights, partials);
    });
  });
}

// `total` is empty while its sum is zero.
void merge_partial(const AttentionLayer& layer, const float* partial, float* total) {
  const int top = layer.largest_index();
  const int sum = layer.sum_index();
  if (partial[sum] == 0) return;
  if (total[sum] == 0) {
    for_each_vector(layer.partial_floats(),
                    [&](VectorSlice at) { at.write(total, at.read(partial)); });
    return;
  }
  const float largest = std::max(partial[top], total[top]);
  const Floats kept = exp(splat(total[top] - largest));
  const Floats added = exp(splat(partial[top] - largest));
  for_each_vector(layer.padded_value_size(), [&](VectorSlice at) {
    at.write(total, fma(at.read(total), kept, at.read(partial) * added));
  });
  total[top] = largest;
  total[sum] = (total[sum] * kept[0]) + (partial[sum] * added[0]);
}

}  // namespace
}  // namespace native
