"""Runs experts and a quantized product at real sizes, and prints what each step asks of the GPU.

The tensors are on torch's `meta` device, where any read by the host raises. Nothing is compiled.
"""

import json
import math
from functools import partial
from types import SimpleNamespace

import torch
import triton
from compile_kernels import compile_only
from compile_weights import empty_matrix
from torch.utils._python_dispatch import TorchDispatchMode

from engine_triton._ops import TritonOps, _Quantized
from engine_triton._packing import Run

WARM_UP = [2**power for power in range(14)]
LATER = [3, 9, 17, 33, 65, 129, 257, 1000, 1025, 8191]


class Count(TorchDispatchMode):
    """Of torch's ops that would launch a kernel."""

    ops = 0

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        self.ops += not op.is_view and "empty" not in op.name()
        return op(*arguments, **keywords or {})


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def experts_of_30b(ops, format, tokens):
    shapes = (128, 1536, 2048), (128, 2048, 768)
    stacks = [empty_matrix(format, shape, torch.bfloat16, "meta") for shape in shapes]
    ops.experts(empty(tokens, 2048), empty(tokens, 128), *stacks, 8, True, "silu")


def experts_of_gpt_oss(ops, tokens):
    rows, routing = ops.dispatch(empty(tokens, 2880), empty(tokens, 32, dtype=torch.float32), 4)
    stack = empty_matrix("mxfp4", (32, 2880, 2880), torch.bfloat16, "meta")
    ops.combine(ops.expert_linear(rows, routing, stack, empty(32, 2880)), routing)


def linear_of_8b(ops, tokens):
    matrix = empty_matrix("awq", (4096, 14336), torch.bfloat16, "meta")
    ops.linear(empty(tokens, 14336), _Quantized([Run(matrix)]), None)


def main():
    compile_only("gfx942")
    variants, grids, run = set(), [], triton.JITFunction.run

    def launch(self, *arguments, grid, **keywords):
        grids.append((self.fn.__name__, math.prod(grid)))
        run(self, *arguments, grid=grid, **keywords)

    triton.JITFunction.run = launch
    # A hook that returns True takes the place of the compiler.
    triton.knobs.runtime.jit_cache_hook = lambda *, key, **rest: variants.add(key) or True
    ops = TritonOps(SimpleNamespace(architecture="gfx942"))
    layers = {
        "30b": partial(experts_of_30b, ops, "plain"),
        "30b-awq": partial(experts_of_30b, ops, "awq"),
        "gpt-oss": partial(experts_of_gpt_oss, ops),
        "8b-awq": partial(linear_of_8b, ops),
    }
    for name, layer in layers.items():
        for tokens in WARM_UP + LATER:
            grids.clear()
            known = len(variants)
            with Count() as count:
                layer(tokens)
            found = {
                "layer": name,
                "tokens": tokens,
                "launches": len(grids) + count.ops,
                "programs": [size for kernel, size in grids if kernel == "_linear"],
                "compiled": len(variants) - known,
            }
            print(json.dumps(found))


if __name__ == "__main__":
    main()
