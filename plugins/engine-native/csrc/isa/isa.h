// Each file of this folder is compiled for one instruction set. It defines a few constants and
// primitives, and then includes kernels/all.h, which builds every kernel from them:
//
//   kLanes, and the vectors Floats, Ints and Words of that many 32-bit lanes
//   kPanelVectors          the vectors that one column of a panel fills
//   kFloatTile, kIntTile   the tokens whose accumulators fit the registers
//   fma, load_float16      a * b + c; kLanes float16 values as floats
//   narrow_to_float16      the reverse
//   load_int8              kLanes signed bytes as integers
//   narrow_to_int8         the reverse, for kHalfChunk integers that are in range
//   Int8Weights, dot_int8  4 levels in each lane, times 4 activations
//   kCentersInt8           whether dot_int8 subtracts the middle level itself
//   dot_narrow             two sets of 4 levels below 64 in each lane, times 4 activations each
//   kAccumulatesInInt16    whether it adds in 16 bits, and so is faster than dot_int8 twice
//   look_up                each byte, which is below 16, replaced by that entry of a table
//   dot_bfloat16           only if NATIVE_HAS_BFLOAT16_DOT is defined
//
// Call one of these functions only on a CPU that has its instructions.
#pragma once

#include "kernels.h"

namespace native {

Kernels portable_kernels();
Kernels avx2_kernels();
Kernels avx512_kernels();
Kernels neon_kernels();

}  // namespace native
