"""Warms a worker up, runs batches of many shapes, and prints how many kernels each had compiled.

The kernels are compiled and not launched, so the logits mean nothing.
"""

import json
from pathlib import Path

import numpy as np
import torch
from compile_kernels import compile_only

from engine import sdk
from engine.contract import (
    Batch,
    CachePlan,
    Config,
    Device,
    LayerSpec,
    ModelSource,
    ModelSpec,
    Probe,
    Status,
    WorkerConfig,
)
from engine_rocm import RocmPlatform
from engine_triton._attention import PagedAttention
from engine_triton._device import Gpu, SimulatedGpu
from engine_triton._graphs import RerunGraph
from engine_triton._worker import GpuWorker

LAYER = LayerSpec(heads=2, kv_heads=1, head_size=32, scale=1.0)
MODEL = ModelSpec(architecture="Test", vocab_size=64, hidden_size=128, layers=(LAYER,))


def build(ops):
    table, weight = torch.zeros(4096, 128).half(), torch.ones(128).half()

    def forward(token_ids, positions, logit_rows, attend):
        x, angles = ops.embedding(token_ids, table), ops.take_rows(table[:, :32], positions)
        x, _ = ops.add_rms_norm(x, ops.rms_norm(x, weight, 1e-5), weight, 1e-5)
        q, k, v = ops.split_heads(x, (2, 1, 1), 32)
        q, k = ops.rope(ops.rms_norm(q, weight[:32], 1e-5), k, angles, angles)
        return ops.gated_activation(ops.take_rows(attend(0, q, k, v), logit_rows), "silu")

    return forward


def batch_of(lengths):
    new = sdk.scratch_batch([new for _, new in lengths], 16)
    pasts = np.array([past for past, _ in lengths], np.int32)
    width = -(-int((pasts + new.query_lens).max()) // 16)
    changes = {
        "past_lens": pasts,
        "positions": new.positions + np.repeat(pasts, new.query_lens),
        "block_tables": np.zeros((len(lengths), width), np.int32),
    }
    return Batch(**vars(new) | changes)


def count_kernels(compiled, enforce_eager):
    # From here on a kernel counts when it is first used, also if another worker has compiled it.
    compiled.clear()
    probe = Probe(status=Status.READY, devices=(Device(name="", architecture="gfx942"),))
    limits = {"max_model_len": 4096, "max_num_seqs": 32, "max_num_batched_tokens": 2048}
    asked = Config(dtype="float16", enforce_eager=enforce_eager, **limits)
    capabilities = RocmPlatform().capabilities(probe, MODEL, asked)
    decided = {"model": MODEL, "probe": probe, "capabilities": capabilities, "cache_dir": Path()}
    device = SimulatedGpu(WorkerConfig(**vars(asked), **decided, max_logit_rows=32))
    device.select, device.programs = lambda: None, Gpu.programs
    worker = GpuWorker(device, PagedAttention(device), sdk.GraphCompiler(RerunGraph))
    worker.load(ModelSource(spec=MODEL, build=build, fingerprint=""))
    worker.allocate(CachePlan(num_blocks=2))
    warm = len(compiled)
    for count in (1, 2, 16, 17):
        for past, new in [
            (0, 1),
            (0, 16),
            (15, 1),
            (255, 1),
            (2047, 1),
            (100, 3),
            (0, 70),
            (900, 70),
        ]:
            worker.forward(batch_of([(past, new)] * count))
            worker.forward(batch_of([(past, new)] * count + [(5, 1)]))
    return {"warm": warm, "later": len(compiled) - warm}


def main():
    compiled = compile_only("gfx942")
    modes = {"eager": True, "graphs": False}
    print(json.dumps({name: count_kernels(compiled, eager) for name, eager in modes.items()}))


if __name__ == "__main__":
    main()
