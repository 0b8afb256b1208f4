// Every kernel, for the instruction set of the file that includes this. See isa/isa.h.
#pragma once

#include "kernels/attention.h"
#include "kernels/elementwise.h"
#include "kernels/input.h"
#include "kernels/latent.h"
#include "kernels/lora.h"
#include "kernels/matmul.h"
#include "kernels/primitives.h"
#include "kernels/recurrence.h"

namespace native {
namespace {

Kernels make_kernels(const char* name) {
  return {.name = name,
          .panel_rows = kPanelRows,
          .float_tile_tokens = kFloatTile,
          .integer_tile_tokens = kIntTile,
          .accumulates_in_int16 = kAccumulatesInInt16,
          .pack_input = pack_input,
          .multiply_panel = multiply_panel,
          .add_lora_product = add_lora_product,
          .write_kv = write_kv,
          .keys_to_values = keys_to_values,
          .attend_segment = attend_segment,
          .merge_partial = merge_partial,
          .recur = recur,
          .rms_norm = rms_norm,
          .layer_norm = layer_norm,
          .rope = rope,
          .activate = activate,
          .add_scaled = add_scaled,
          .multiply_add = multiply_add,
          .scale = scale,
          .softcap = softcap,
          .unary = unary,
          .binary = binary,
          .sum = sum_row,
          .softmax = softmax_row,
          .top_k_mask = top_k_mask};
}

}  // namespace
}  // namespace native
