"""PagedAttention against the reference, over caches that start full of NaN."""

import numpy as np
import pytest
import torch

from engine import sdk
from engine.contract import SCRATCH_BLOCK, Batch, LayerSpec

BLOCKS = 24
# New tokens of three sequences, step by step: prompts, chunks, mixed batches and decoding.
STEPS = [
    (5, 70, 1),
    (1, 1, 1),
    (40, 1, 30),
    (1, 33, 0),
    (0, 1, 0),
    (1, 1, 1),
    (2, 60, 3),
    (1, 1, 1),
]


def batches(block_size):
    tables = np.random.default_rng(0).permutation(np.arange(1, BLOCKS, dtype=np.int32))
    tables, past = tables[:21].reshape(3, 7), np.zeros(3, np.int32)
    for new in np.array(STEPS, np.int32):
        starts, lens = past[new > 0], new[new > 0]
        counts = -(-(starts + lens) // block_size)
        used = np.arange(counts.max()) < counts[:, None]
        query_start = np.cumsum([0, *lens], dtype=np.int32)
        yield Batch(
            token_ids=np.zeros(lens.sum(), np.int32),
            positions=np.concatenate(list(map(np.arange, starts, starts + lens)), dtype=np.int32),
            query_start=query_start,
            past_lens=starts,
            block_tables=np.where(used, tables[new > 0, : counts.max()], SCRATCH_BLOCK),
            logit_rows=query_start[1:] - 1,
        )
        past = past + new


def layer(heads=4, kv_heads=2, head_size=64, window=None):
    return LayerSpec(heads=heads, kv_heads=kv_heads, head_size=head_size, scale=0.2, window=window)


LAYERS = [
    *(layer(heads, kv_heads) for heads, kv_heads in [(2, 2), (9, 3), (4, 1)]),
    *(layer(head_size=size) for size in (4, 8, 16, 24, 80, 128, 256)),
    *(layer(window=window) for window in (1, 7, 32, 45, 1000)),
]


@pytest.mark.parametrize("spec", LAYERS, ids=lambda s: "-".join(map(str, vars(s).values())))
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 1e-2)])
def test_attention_matches_reference(spec, dtype, tolerance, platform, configure):
    config = configure(dtype, layers=(spec,))
    attention = platform.create_attention(config)
    reference = sdk.ReferenceAttention(sdk.TorchDevice(configure(layers=(spec,))))
    cache, reference_cache = attention.allocate(spec, BLOCKS), reference.allocate(spec, BLOCKS)
    rng, step = np.random.default_rng(1), None
    for batch in batches(config.capabilities.block_size):
        qkv = [
            rng.standard_normal((len(batch.positions), heads, spec.head_size), np.float32)
            for heads in (spec.heads, spec.kv_heads, spec.kv_heads)
        ]
        inputs = *qkv, cache, attention.plan(batch, None)
        if step is None:
            step = platform.create_compiler(config).compile(
                lambda *nodes: attention.attend(spec, *nodes), inputs, None, config.cache_dir
            )
            step(*inputs)
            assert sum(p.tensor.byte_size for p in cache) == BLOCKS * attention.block_bytes(spec)
            for pages in cache:
                pages.tensor.data[...] = np.nan
        expected = reference.attend(
            spec, *map(torch.from_numpy, qkv), reference_cache, reference.plan(batch, None)
        )
        np.testing.assert_allclose(step(*inputs), expected.numpy(), atol=tolerance, equal_nan=False)
