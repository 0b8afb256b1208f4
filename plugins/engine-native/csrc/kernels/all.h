// Every kernel, for the instruction set of the file that includes this. See isa/isa.h.
#pragma once

#include "kernels/attention.h"
#include "kernels/elementwise.h"
#include "kernels/input.h"
#include "kernels/matmul.h"

namespace native {
namespace {

Kernels make_kernels(const char* name) {
  return {.name = name,
          .panel_rows = kPanelRows,
          .float_tile_tokens = kFloatTile,
          .integer_tile_tokens = kIntTile,
          .pack_input = pack_input,
          .multiply_panel = multiply_panel,
          .write_kv = write_kv,
          .attend_segment = attend_segment,
          .merge_partial = merge_partial,
          .rms_norm = rms_norm,
          .layer_norm = layer_norm,
          .rope = rope,
          .activate = activate,
          .add_scaled = add_scaled,
          .scale = scale,
          .softcap = softcap};
}

}  // namespace
}  // namespace native
