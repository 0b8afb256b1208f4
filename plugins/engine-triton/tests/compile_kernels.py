"""Compiles the kernels for a GPU that is not there, and prints a line of JSON for each.

Usage: compile_kernels.py ARCHITECTURE [DTYPE:HEAD_SIZE:GROUP[:FLAG]... | rows | experts]...

The flags are `capped`, `sinks`, `latent` and `large`.
`large` puts the keys and the values past 2 GiB each, which on AMD rules out 32-bit offsets.

The backend and the ops launch the kernels as they do in a step, so Triton specialises them as it
would on the device. Only the launch itself is left out.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine import sdk
from engine.contract import LayerSpec
from engine_triton._attention import PagedAttention
from engine_triton._kernels import experts, rows


def compile_only(architecture):
    """From now on launches only compile. Returns the list that new kernels are added to."""
    if architecture.startswith("sm_"):
        target = GPUTarget("cuda", int(architecture[3:]), 32)
    else:
        target = GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    compiled, run = [], triton.JITFunction.run

    def record(self, *args, grid, warmup, **kwargs):
        if (kernel := run(self, *args, grid=grid, warmup=True, **kwargs)) not in compiled:
            compiled.append(kernel)

    triton.JITFunction.run = record
    return compiled


def describe(kernel):
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        spills = int(re.search(r"\.vgpr_spill_count:\s+(\d+)", code)[1])
        registers = int(re.search(r"\.vgpr_count:\s+(\d+)", code)[1])
    else:
        code = kernel.asm["ptx"]
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            usage = subprocess.check_output(command, text=True)
        spills, registers = (int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("STACK", "REG"))
    signature = re.search(r"tt\.func public .*", kernel.asm["ttir"])[0]
    pointers = [each for each in signature.split("%") if "!tt.ptr" in each]
    return {
        "kernel": kernel.name,
        "matrix": bool(re.search(r"v_mfma|v_wmma|mma\.sync|wgmma\.|tcgen05\.mma", code)),
        "tf32": bool(re.search(r"\.tf32|_xf32", code)),
        "wide_pointers": any("tt.pointer_range" not in each for each in pointers),
        "spills": spills,
        "registers": registers,
        "shared": kernel.metadata.shared,
    }


def launch_attention(architecture, dtype, head_size, group, *flags):
    limits = {"window": 4096, "softcap": 50.0} if "capped" in flags else {}
    if "latent" in flags:
        limits["latent_size"] = int(head_size) - 64
    layer = LayerSpec(
        heads=2 * int(group), kv_heads=2, head_size=int(head_size), scale=0.1, **limits
    )
    config = SimpleNamespace(
        dtype=dtype,
        model=SimpleNamespace(layers=(layer,)),
        capabilities=SimpleNamespace(block_size=16),
    )
    device = sdk.TorchDevice(config)
    device.architecture, device.programs = architecture, 2048
    attention = PagedAttention(device)
    # The pages of a large cache stay untouched.
    blocks = (4 << 30) // attention.block_bytes(layer) + 1 if "large" in flags else 2
    cache = attention.allocate(layer, blocks)
    batch = sdk.scratch_batch([2, 1], 16)
    meta = attention.plan(batch, None)._replace(longest=4096)
    qkv = torch.empty(3, layer.heads + 4, layer.head_size, dtype=device.dtype)
    sinks = qkv.new_empty(layer.heads) if "sinks" in flags else None
    attention.attend_with_sinks(layer, *qkv.split([layer.heads, 2, 2], dim=1), sinks, cache, meta)


def launch_experts():
    """Each 16-bit tile once: on a stack past 2 GiB, and at the sizes of gpt-oss."""
    for dtype, count, shape in [
        (torch.bfloat16, 8, (256, 1024, 7168)),
        (torch.float16, 8192, (32, 5760, 2880)),
    ]:
        x, matrices = torch.empty(count, shape[2], dtype=dtype), torch.empty(shape, dtype=dtype)
        bias = x.new_empty(shape[:2]) if dtype == torch.float16 else None
        order, starts = torch.arange(count), torch.empty(shape[0] + 1, dtype=torch.int32)
        experts.expert_linear(x, matrices, bias, order, starts)


def launch_rows():
    for dtype, kind in zip(
        (torch.bfloat16, torch.float16, torch.float32), ("silu", "gelu_tanh", "gelu"), strict=True
    ):
        x, heads = torch.empty(3, 4096, dtype=dtype), torch.empty(3, 8, 128, dtype=dtype)
        rotated = torch.empty(3, 128 if kind == "silu" else 96, dtype=dtype)
        rows.rms_norm(x, None if kind == "gelu" else x, x[0], 1e-5)
        rows.rope(heads, heads[:, :2], rotated, rotated)
        rows.gated_activation(x, kind)


def main(architecture, *cases):
    compiled = compile_only(architecture)
    for case in cases:
        before = len(compiled)
        if launch := {"rows": launch_rows, "experts": launch_experts}.get(case):
            launch()
        else:
            launch_attention(architecture, *case.split(":"))
        for kernel in compiled[before:]:
            print(json.dumps({"case": case, **describe(kernel)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
