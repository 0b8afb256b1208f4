"""Compiles the kernels for a GPU that is not there, and prints a line of JSON for each.

Usage: compile_kernels.py ARCHITECTURE [DTYPE:HEAD_SIZE:GROUP[:FLAG]... | rows]...

The flags are `window`, `capped` (with a window), `sinks`, `latent`, `bidirectional`, `fp8_e4m3`,
`fp8_e5m2`, `all` and `large`.
`all` adds two simpler kernels: prefill that splits no context, and decode without drafts.
`large` puts the keys and the values past 2 GiB each, which on AMD rules out 32-bit offsets.

The backend and the ops launch the kernels as they do in a step, so Triton specialises them as it
would on the device. Only the launch itself is left out.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine import sdk
from engine.contract import LayerSpec
from engine_triton._attention import PagedAttention
from engine_triton._kernels import rows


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
    if "window" in flags:
        limits["window"] = 1024
    limits["bidirectional"] = "bidirectional" in flags
    if "latent" in flags:
        limits["latent_size"] = int(head_size) - 64
    layer = LayerSpec(
        heads=2 * int(group), kv_heads=2, head_size=int(head_size), scale=0.1, **limits
    )
    config = SimpleNamespace(
        dtype=dtype,
        kv_cache_dtype=next((flag for flag in flags if flag.startswith("fp8")), None),
        model=SimpleNamespace(layers=(layer,)),
        capabilities=SimpleNamespace(block_size=16),
    )
    device = sdk.TorchDevice(config)
    device.architecture, device.programs = architecture, 2048
    attention = PagedAttention(device)
    # The pages of a large cache stay untouched.
    blocks = (4 << 30) // attention.block_bytes(layer) + 1 if "large" in flags else 2
    cache = attention.allocate(layer, blocks)
    qkv = torch.empty(11, layer.heads + 4, layer.head_size, dtype=device.dtype)
    q, k, v = qkv.split([layer.heads, 2, 2], dim=1)
    sinks = qkv.new_empty(layer.heads) if "sinks" in flags else None
    for past, lengths in [(4096, [9, 2]), (0, [10, 1])][: 2 if "all" in flags else 1]:
        batch = sdk.scratch_batch(lengths, 16)
        meta = attention.plan(replace(batch, past_lens=batch.past_lens + past), None)
        attention.attend_with_sinks(layer, q, k, v, sinks, cache, meta)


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
        if case == "rows":
            launch_rows()
        else:
            launch_attention(architecture, *case.split(":"))
        for kernel in compiled[before:]:
            print(json.dumps({"case": case, **describe(kernel)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
