"""Paged attention, its KV write included, beside PyTorch's kernels on unpaged keys and values."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from measuring import Benchmark
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from engine.contract import Batch, Config, Host, LayerSpec, ModelSpec, WorkerConfig


class Shape(NamedTuple):
    sequences: int
    new: int
    context: int
    wanted_bandwidth: float | None = None


SHAPES = [
    Shape(1, 1, 4096),
    Shape(1, 1, 32768),
    Shape(64, 1, 512),
    Shape(64, 1, 4096, wanted_bandwidth=0.8),
    Shape(256, 1, 1024),
    Shape(16, 128, 128),
    Shape(1, 2048, 2048),
    Shape(1, 8192, 8192),
]
TOY_SHAPES = [Shape(2, 1, 160, wanted_bandwidth=0.8), Shape(2, 32, 32)]
LAYER = LayerSpec(heads=32, kv_heads=8, head_size=128, scale=128**-0.5)
TOY_LAYER = LayerSpec(heads=2, kv_heads=1, head_size=32, scale=32**-0.5)
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def report_attention(benchmark: Benchmark) -> None:
    layer, shapes = (TOY_LAYER, TOY_SHAPES) if benchmark.simulate else (LAYER, SHAPES)
    print(
        f"\nAttention with {layer.heads} heads of {layer.head_size} on {layer.kv_heads} KV heads:\n"
    )
    print("| Sequences | New tokens | Context | engine, µs | PyTorch, µs | Share of bandwidth |")
    print("|---|---|---|---|---|---|")
    for shape in shapes:
        q, k, v = (
            torch.randn(
                shape.sequences, length, heads, layer.head_size, device=benchmark.device
            ).bfloat16()
            for length, heads in [(shape.new, layer.heads), *[(shape.context, layer.kv_heads)] * 2]
        )
        ours = _paged(benchmark, layer, shape, q, k, v)
        result, seconds = ours(), benchmark.kernel_seconds(ours)
        timings = sorted(_pytorch_timings(benchmark, result, q, k, v))
        fastest = f"{timings[0][0] * 1e6:.1f} ({timings[0][1]})" if timings else "no fused kernel"
        share = (k.nbytes + v.nbytes) / seconds / benchmark.bandwidth
        cells = (
            *shape[:3],
            f"{seconds * 1e6:.1f}",
            fastest,
            f"{share:.2f}" if shape.new == 1 else "",
        )
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        if shape.wanted_bandwidth:
            name = f"Share of bandwidth, decode attention at {shape.sequences} x {shape.context}"
            benchmark.target(name, share, shape.wanted_bandwidth)


def _paged(
    benchmark: Benchmark, layer: LayerSpec, shape: Shape, q: Tensor, k: Tensor, v: Tensor
) -> Callable[[], Tensor]:
    """The step, on a cache whose blocks are shuffled and hold the past tokens."""
    platform = import_module(f"engine_{benchmark.platform}").engine_platform()
    # Only a simulation reads the architecture from this. On a GPU the backend asks the device.
    probe = platform.probe_simulation(Host(packages={"torch": "", "triton": "3.7"}))
    model = ModelSpec(architecture="", vocab_size=1, hidden_size=1, layers=(layer,))
    asked = Config(
        dtype="bfloat16",
        max_model_len=shape.context,
        max_num_seqs=shape.sequences,
        max_num_batched_tokens=shape.sequences * shape.context,
        simulate=benchmark.simulate,
    )
    capabilities = platform.capabilities(probe, model, asked)
    decided = {"model": model, "probe": probe, "capabilities": capabilities, "cache_dir": Path()}
    attention = platform.create_attention(
        WorkerConfig(**vars(asked), **decided, max_logit_rows=shape.sequences)
    )
    blocks = shape.sequences * shape.context // capabilities.block_size
    cache = attention.allocate(layer, blocks + 1)
    tables = np.random.default_rng(0).permutation(np.arange(1, blocks + 1, dtype=np.int32))

    def step(queries: Tensor, start: int, end: int) -> Callable[[], Tensor]:
        query_start = np.arange(shape.sequences + 1, dtype=np.int32) * (end - start)
        batch = Batch(
            token_ids=np.zeros(query_start[-1], np.int32),
            positions=np.tile(np.arange(start, end, dtype=np.int32), shape.sequences),
            query_start=query_start,
            past_lens=np.full(shape.sequences, start, np.int32),
            block_tables=tables.reshape(shape.sequences, -1),
            logit_rows=query_start[1:] - 1,
        )
        inputs = [x.flatten(0, 1) for x in (queries, k[:, start:end], v[:, start:end])]
        return partial(attention.attend, layer, *inputs, cache, attention.plan(batch, None))

    if past := shape.context - shape.new:
        step(q[:, :1].expand(-1, past, -1, -1), 0, past)()
    return step(q, past, shape.context)


def _pytorch_timings(
    benchmark: Benchmark, ours: Tensor, q: Tensor, k: Tensor, v: Tensor
) -> Iterator[tuple[float, str]]:
    """The time and name of each SDPA backend that takes the shape. Each must match ours."""
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    sdpa, causal = scaled_dot_product_attention, q.shape[2] > 1
    variants = [partial(sdpa, q, k, v, is_causal=causal, enable_gqa=True)]
    if causal:
        repeated = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
        variants.append(partial(sdpa, q, *repeated, is_causal=True))
    else:
        # The heads of a group as rows of one query, which reads keys and values only once.
        variants.append(partial(sdpa, q.view(*k.shape[:2], -1, q.shape[3]), k, v))
    for backend in BACKENDS:
        for variant in variants:
            with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
                try:
                    theirs = variant().reshape(q.shape).transpose(1, 2).reshape(ours.shape)
                except RuntimeError:
                    continue  # This backend does not take the shape on this device.
                error = (ours - theirs).float().norm() / theirs.float().norm()
                assert error < 0.02, f"The result is {error:.1%} off that of {backend.name}."
                seconds = benchmark.kernel_seconds(variant)
            yield seconds, backend.name.removesuffix("_ATTENTION").lower()
