"""As compile_kernels.py, for experts and quantized weights, at the sizes of real models.

Usage: compile_weights.py ARCHITECTURE [FORMAT:DTYPE:MATRIX:TOKENS | routing]...

The tensors' memory is never touched.
"""

import json
import math
import re
import sys

import torch
from compile_kernels import compile_only, describe

from engine_triton._kernels import experts
from engine_triton._kernels.linear import linear
from engine_triton._kernels.packed import Layout, PackedMatrix, dequantize

# With the words of a block's codes and of its scales.
FORMATS = {
    "awq": (Layout("uint4", "float16", 1, True), 16, 1),
    "awq32": (Layout("uint4", "bfloat16", 4, True), 16, 3),
    "int8": (Layout("uint8", "bfloat16", 1, True), 32, 1),
    "fp8": (Layout("e4m3", "float32", 1, False), 32, 1),
    "mxfp4": (Layout("e2m1", "e8m0", 4, False), 16, 1),
    "nvfp4": (Layout("e2m1", "e4m3", 8, False), 16, 2),
}
# With the experts of a token. DeepSeek's stack is past 2 GiB, which on AMD gets other kernels.
MATRICES = {
    "8b": ((4096, 14336), 0),
    "30b": ((128, 1536, 2048), 8),
    "gpt-oss": ((32, 5760, 2880), 4),
    "deepseek": ((256, 2048, 7168), 8),
}


def empty_matrix(name, shape, dtype, device="cpu"):
    if name == "plain":
        return torch.empty(shape, dtype=dtype, device=device)
    layout, code_words, scale_words = FORMATS[name]
    rows, blocks = math.prod(shape[:-1]), -(-shape[-1] // 128)
    with torch.device(device):
        words = torch.empty(blocks, rows, code_words, dtype=torch.int32)
        scales = torch.empty(blocks, scale_words, rows, dtype=torch.int32)
        row_scales = torch.empty(rows) if name == "nvfp4" else None
    return PackedMatrix(shape, layout, words, scales, row_scales)


def launch_product(architecture, name, dtype, matrix_name, tokens):
    """With 0 tokens, the matrix is dequantized."""
    (shape, top_k), dtype, tokens = MATRICES[matrix_name], getattr(torch, dtype), int(tokens)
    matrix, routing = empty_matrix(name, shape, dtype), None
    if not tokens:
        return dequantize(matrix, torch.empty(64, dtype=torch.int32), dtype)
    if top_k:
        starts = torch.empty(shape[0] + 1, dtype=torch.int32)
        routing = experts.Routing(None, torch.arange(tokens * top_k), starts)
    bias = torch.empty(shape[:-1], dtype=dtype) if matrix_name == "gpt-oss" else None
    return linear(architecture, torch.empty(tokens, shape[-1], dtype=dtype), matrix, bias, routing)


def launch_routing():
    routing = experts.route(torch.empty(2, 128).bfloat16(), 8, softmax=True, renormalize=True)
    experts.combine(torch.empty(16, 2048).bfloat16(), routing)


def flushes(kernel):
    """Whether multiplications flush subnormal float32 to 0, which breaks dequantization."""
    if "amdgcn" in kernel.asm:
        return not re.search(r"float_denorm_mode_32 3", kernel.asm["amdgcn"])
    return bool(re.search(r"(mul|fma)\S*\.ftz", kernel.asm["ptx"]))


def main(architecture, *cases):
    compiled = compile_only(architecture)
    for case in cases:
        before = len(compiled)
        launch_routing() if case == "routing" else launch_product(architecture, *case.split(":"))
        for kernel in compiled[before:]:
            print(json.dumps({"case": case, **describe(kernel), "ftz": flushes(kernel)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
