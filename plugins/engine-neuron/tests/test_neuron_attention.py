import numpy as np
import pytest
import torch

from engine import sdk
from engine.contract import SCRATCH_BLOCK, Batch, Bucket, LayerSpec

BLOCK = 32
LAYERS = (
    LayerSpec(heads=4, kv_heads=2, head_size=16, scale=0.25),
    LayerSpec(heads=3, kv_heads=1, head_size=10, scale=0.7, window=40, softcap=2.0),
    LayerSpec(heads=2, kv_heads=2, head_size=80, scale=0.1, window=1),
    LayerSpec(heads=2, kv_heads=1, head_size=8, scale=0.4, window=4096),
    LayerSpec(heads=4, kv_heads=2, head_size=16, scale=0.25, window=40, sinks=True),
    LayerSpec(heads=4, kv_heads=1, head_size=16, scale=0.25, latent_size=12),
)
TABLES = np.array([[7, 2, 9, 4, 11], [1, 8, 3, 10, 5]], np.int32)
PREFILL = Bucket(sequences=1, query_len=48, context_len=150, logit_rows=1)
DECODE = Bucket(sequences=4, query_len=1, context_len=150, logit_rows=4)


def make_batch(spans, window=None):
    """From (sequence, start, end). Blocks before the window have been freed."""
    owners, starts, ends = np.array(spans, np.int32).T
    tables = TABLES[owners, : -(-ends.max() // BLOCK)]
    if window:
        tables[np.arange(tables.shape[1]) < (starts[:, None] - window + 1) // BLOCK] = SCRATCH_BLOCK
    positions = np.concatenate([np.arange(a, b, dtype=np.int32) for _, a, b in spans])
    query_start = np.cumsum([0, *(ends - starts)], dtype=np.int32)
    return Batch(
        token_ids=positions,
        positions=positions,
        query_start=query_start,
        past_lens=starts,
        block_tables=tables,
        logit_rows=query_start[1:] - 1,
    )


@pytest.mark.parametrize("layer", LAYERS)
def test_it_matches_the_reference_though_stale_slots_hold_nan(platform, configure, layer):
    config = configure(layers=LAYERS)
    static = platform.create_attention(config)
    reference = sdk.ReferenceAttention(sdk.TorchDevice(config))
    cache, reference_cache = static.allocate(layer, 12), reference.allocate(layer, 12)
    assert static.block_bytes(layer) * 12 == sum(part.nbytes for part in cache)
    for part in cache:
        part.fill_(torch.nan)
    steps = [([(0, a, b)], PREFILL) for a, b in [(0, 48), (48, 70), (70, 118), (118, 147)]]
    steps += [([(1, 0, 31)], PREFILL)]
    steps += [([(0, 147 + i, 148 + i), (1, 31 + i, 32 + i)], DECODE) for i in range(3)]
    torch.manual_seed(0)
    for spans, bucket in steps:
        batch = make_batch(spans, layer.window)
        count = len(batch.positions)
        heads = (layer.heads, layer.kv_heads, layer.kv_heads)
        q, k, v = torch.randn(bucket.tokens, sum(heads), layer.head_size).split(heads, dim=1)
        v = k[..., : layer.latent_size] if layer.latent_size else v
        method = "attend_with_sinks" if layer.sinks else "attend"
        sinks = [3 * torch.randn(layer.heads)] if layer.sinks else []
        found = getattr(static, method)(layer, q, k, v, *sinks, cache, static.plan(batch, bucket))
        unpadded = q[:count], k[:count], v[:count]
        expected = getattr(reference, method)(
            layer, *unpadded, *sinks, reference_cache, reference.plan(batch, None)
        )
        torch.testing.assert_close(found[:count], expected, atol=1e-5, rtol=1e-5)


def test_a_window_reads_only_its_own_blocks(platform, configure):
    attention = platform.create_attention(configure(layers=LAYERS))
    contexts = attention.plan(make_batch([(0, 149, 150)]), DECODE).contexts
    assert contexts[None].blocks[:5].tolist() == [7, 2, 9, 4, 11]
    assert contexts[40].blocks.view(4, -1)[0].tolist() == [4, 11, 0]
