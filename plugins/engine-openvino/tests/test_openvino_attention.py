"""PagedAttention against the reference, over caches that start full of NaN."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from engine import sdk
from engine.contract import SCRATCH_BLOCK, Batch, EngineError, LayerSpec, Weight
from engine_openvino._attention import within_window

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
            for part in cache:
                part.tensor.data[...] = np.nan
        expected = reference.attend(
            spec, *map(torch.from_numpy, qkv), reference_cache, reference.plan(batch, None)
        )
        np.testing.assert_allclose(step(*inputs), expected.numpy(), atol=tolerance, equal_nan=False)


def plain_attention(spec, q, k, v, sinks, ends):
    """The last tokens of one sequence, whose keys and values are all given."""
    k, v = (x.repeat(spec.heads // spec.kv_heads, axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k, dtype=np.float64) * spec.scale
    distance = np.arange(len(k))[-len(q) :, None] - np.arange(len(k))
    before_end = np.arange(len(k)) < ends[:, None] if spec.bidirectional else distance >= 0
    weights = np.exp(scores) * (before_end & (distance < (spec.window or np.inf)))
    total = weights.sum(-1, keepdims=True) + (np.exp(sinks)[:, None, None] if spec.sinks else 0)
    return np.einsum("hqk,khd->qhd", weights / total, v).reshape(len(q), -1)


def freed(batch, window):
    """With the scratch block in place of those before the window, as core leaves them."""
    ends = 32 * np.arange(1, batch.block_tables.shape[1] + 1)
    old = ends <= batch.past_lens[:, None] + 1 - (window or np.inf)
    return replace(batch, block_tables=np.where(old, SCRATCH_BLOCK, batch.block_tables))


# Whole queries, spans after past tokens, several in a query, and ones that cross blocks.
SPANS = [
    [(0, 5), (8, 20), (21, 46), (48, 50)],
    [(0, 70), (73, 75), (107, 160)],
    [(2, 32), (33, 36)],
]
ENDS = np.tile(np.arange(1, 171, dtype=np.int32), (3, 1))
for ends, spans in zip(ENDS, SPANS, strict=True):
    for start, end in spans:
        ends[start:end] = end

MODELS = {
    # Causal layers lie between the others, since all share one kernel.
    "bidirectional": [
        replace(layer(window=window), bidirectional=both, sinks=window == 12)
        for window in (None, 1, 12, 25, 45)
        for both in (True, False)
    ],
    "sinks": [replace(layer(window=window), sinks=True) for window in (None, 9)] + [layer()],
    "freed blocks": [layer(window=window) for window in (1, 7, 32, 45)],
    "head sizes": [layer(4, 2, 256, window=9), layer(4, 1, 512), layer(4, 2, 32)],
    "query heads": [layer(2), layer(6), replace(layer(4), sinks=True)],
    "latent": [
        replace(layer(5, 1, 576), latent_size=512, scale=0.05),
        replace(layer(4, 1, 24), latent_size=16),
    ],
}


@pytest.mark.parametrize(
    ("name", "cache_dtype", "tolerance"),
    [
        *((name, "float32", 5e-5) for name in MODELS),
        *((name, "float16", 1e-2) for name in ("sinks", "latent", "bidirectional")),
        *((name, "int8", 0.2) for name in ("sinks", "latent", "freed blocks", "bidirectional")),
    ],
)
def test_layers_of_one_graph(name, cache_dtype, tolerance, platform, configure, compiled):
    specs, rng = MODELS[name], np.random.default_rng(2)
    config = configure(layers=tuple(specs), kv_cache_dtype=cache_dtype)
    attention = platform.create_attention(config)
    caches = [attention.allocate(spec, BLOCKS) for spec in specs]
    sinks = [torch.linspace(-1, 4, spec.heads) for spec in specs]

    def graph(ops, *layers):
        results = []
        for spec, own, (q, k, v, *rest) in zip(specs, sinks, layers, strict=True):
            if spec.sinks:
                node = ops.constant(Weight(name="sinks", shape=own.shape, read=own.clone))
                results.append(attention.attend_with_sinks(spec, q, k, v, node, *rest))
            else:
                results.append(attention.attend(spec, q, k, v, *rest))
        return ops.concat(results)

    def sequences(spec):
        sizes = spec.heads, spec.kv_heads, spec.kv_heads
        q, k, v = (rng.standard_normal((3, 170, n, spec.head_size), np.float32) for n in sizes)
        return q, k, k[..., : spec.latent_size] if spec.latent_size else v

    values, step = list(map(sequences, specs)), None
    for new, causal in zip(np.array(STEPS), batches(32), strict=True):
        tokens = np.arange(3).repeat(new), causal.positions
        batch = replace(causal, attention_ends=ENDS[tokens])
        inputs = [
            (
                *(np.ascontiguousarray(x[tokens]) for x in qkv),
                cache,
                attention.plan(within_window(freed(batch, spec.window), spec.window, 32), None),
            )
            for spec, qkv, cache in zip(specs, values, caches, strict=True)
        ]
        if step is None:
            step = compiled(config, graph, *inputs)
            step(*inputs)
            for spec, cache in zip(specs, caches, strict=True):
                size = sum(part.tensor.byte_size for part in set(cache))
                assert size == BLOCKS * attention.block_bytes(spec)
                for part in cache:
                    part.tensor.data.view(np.uint8)[...] = 255  # NaN
        spans = list(zip(np.flatnonzero(new), batch.past_lens, batch.context_lens, strict=True))
        expected = [
            np.concatenate(
                [
                    plain_attention(spec, q[s, a:b], k[s, :b], v[s, :b], own.numpy(), ENDS[s, a:b])
                    for s, a, b in spans
                ]
            )
            for spec, own, (q, k, v) in zip(specs, sinks, values, strict=True)
        ]
        np.testing.assert_allclose(step(*inputs), np.hstack(expected), atol=tolerance)


def test_spans_that_touch_are_refused(platform, configure):
    attention = platform.create_attention(configure(layers=(MODELS["bidirectional"][0],)))
    batch = replace(sdk.scratch_batch([4], 32), attention_ends=np.array([2, 2, 4, 4], np.int32))
    with pytest.raises(EngineError, match="no token between"):
        attention.plan(batch, None)


def test_a_mask_past_32_bit_offsets_is_refused(platform, configure):
    layer = LayerSpec(heads=1, kv_heads=1, head_size=16, scale=1, window=8, bidirectional=True)
    tokens = 46_341  # The first whose square is past 2**31.
    batch = replace(sdk.scratch_batch([tokens], 32), attention_ends=np.full(tokens, tokens, "i4"))
    with pytest.raises(EngineError, match="Lower --max-num-batched-tokens"):
        platform.create_attention(configure(layers=(layer,))).plan(batch, None)


def test_a_latent_layer_caches_only_its_keys(platform, configure):
    attention = platform.create_attention(configure("float16"))
    assert attention.block_bytes(MODELS["latent"][0]) == 32 * 576 * 2
