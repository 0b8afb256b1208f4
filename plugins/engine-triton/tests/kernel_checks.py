"""The kernels against plain torch: on a GPU, or with TRITON_INTERPRET=1 on the CPU.

Triton reads that variable as it is imported, so test_triton_kernels.py runs these in a process of
their own.
"""

import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from engine import sdk
from engine.contract import (
    SCRATCH_BLOCK,
    Batch,
    Bucket,
    Capabilities,
    Device,
    LayerSpec,
    ModelSpec,
    Probe,
    Status,
    WorkerConfig,
)
from engine_triton import _attention
from engine_triton._attention import PagedAttention
from engine_triton._device import device_for
from engine_triton._graphs import DeviceGraphs, RerunGraph
from engine_triton._kernels.kv_cache import write_kv
from engine_triton._ops import TritonOps

SIMULATED = os.environ.get("TRITON_INTERPRET") == "1"
BLOCK = 16
TOLERANCES = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 3e-2}
FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def layer_of(heads=4, kv_heads=2, head_size=32, **rest):
    return LayerSpec(heads=heads, kv_heads=kv_heads, head_size=head_size, scale=0.17, **rest)


def device_of(dtype="float32", layer=None, architecture="gfx942", kv_cache_dtype=None):
    torch.manual_seed(0)
    layers = (layer or layer_of(),)
    config = WorkerConfig(
        dtype=dtype,
        kv_cache_dtype=kv_cache_dtype,
        max_model_len=2048,
        max_num_seqs=8,
        max_num_batched_tokens=512,
        max_logit_rows=8,
        simulate=SIMULATED,
        model=ModelSpec(architecture="Test", vocab_size=8, hidden_size=8, layers=layers),
        probe=Probe(status=Status.READY, devices=(Device(name="", architecture=architecture),)),
        capabilities=Capabilities(dtypes=(dtype,), block_size=BLOCK),
        cache_dir=Path(),
    )
    device = device_for(config)
    device.select()
    return device


def random(device, *shape):
    return torch.randn(shape).to(device.torch_device, device.dtype)


def assert_near(device, found, expected):
    tolerance = TOLERANCES[device.config.dtype]
    assert found.dtype == device.dtype
    torch.testing.assert_close(found.float(), expected.float(), atol=tolerance, rtol=tolerance)


def sinks_of(layer, like):
    return torch.linspace(-3, 6, layer.heads).to(like)


def ends_of(past, new):
    """One span from position 0. Otherwise text, a span, text, and a span to the end."""
    ends = np.arange(past + 1, past + new + 1, dtype=np.int32)
    if not past:
        return np.full_like(ends, new)
    ends[new // 8 : new * 5 // 8] = past + new * 5 // 8
    ends[new * 5 // 8 + 1 :] = past + new
    return ends


def dense_attention(layer, q, k, v):
    """Of the last `len(q)` tokens."""
    k, v = (x.float().repeat_interleave(layer.heads // layer.kv_heads, 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * layer.scale
    if layer.softcap:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    positions = torch.arange(len(k), device=q.device)
    distance = positions[-len(q) :, None] - positions
    later = distance < 0
    if layer.bidirectional:
        later = positions >= torch.tensor(ends_of(len(k) - len(q), len(q)))[:, None].to(q.device)
    scores[:, later | (distance >= (layer.window or math.inf))] = -math.inf
    if layer.sinks:
        scores = torch.cat([scores, sinks_of(layer, q)[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v).flatten(1)


def tensors_of(cache):
    return [part for part in cache if torch.is_tensor(part)]


def fill_with_nan(cache, blocks):
    for part in tensors_of(cache):
        part[blocks] = math.nan if part.is_floating_point() else 0x7F


def in_fp8(x, name):
    """By torch's own conversion: the codes, and what each is multiplied by."""
    largest = torch.finfo(FP8[name]).max
    factor = largest / x.float().abs().amax(-1, keepdim=True)
    # The kernel too rounds twice, with the largest magnitude in float16's last binade or at 1.75.
    shift = 256 if name == "fp8_e4m3" else 1
    halves = (x.float() * factor / shift).half().float() * shift
    return halves.cpu().to(FP8[name]), 1 / factor


def as_stored(device, x):
    if (name := device.config.kv_cache_dtype) is None:
        return x
    codes, scales = in_fp8(x, name)
    return codes.float().to(x.device) * scales


def step_with_history(device, cache, lengths, first_block=1):
    """For (past, new) lengths: the batch, q, k and v side by side, and the right result."""
    (layer,) = device.config.model.layers
    widths = [-(-(past + new) // BLOCK) for past, new in lengths]
    unused = iter(first_block + np.random.default_rng(0).permutation(sum(widths)))
    tables = np.full((len(lengths), max(widths)), SCRATCH_BLOCK, np.int32)
    fused, expected = [], []
    for table, width, (past, new) in zip(tables, widths, lengths, strict=True):
        table[:width] = [next(unused) for _ in range(width)]
        qkv = random(device, past + new, layer.heads + 2 * layer.kv_heads, layer.head_size)
        q, k, v = split(layer, qkv)
        blocks, offsets = np.divmod(np.arange(past), BLOCK)
        fill_with_nan(cache, table[:width].tolist())
        history = [k[:past], v[:past], None, None]
        if name := device.config.kv_cache_dtype:
            codes = [in_fp8(x, name)[0].view(torch.int8) for x in history[:2]]
            history = codes + [x.abs().amax(-1) for x in history[:2]]
        for part, stored in zip(cache, history, strict=False):
            if part is not None:
                part[table[blocks].tolist(), :, offsets.tolist()] = stored.to(part)
        k = as_stored(device, k)
        v = k[..., : layer.latent_size] if layer.latent_size else as_stored(device, v)
        if layer.window:
            table[: max(0, past - layer.window + 1) // BLOCK] = SCRATCH_BLOCK
        fused.append(qkv[past:])
        expected.append(dense_attention(layer, q[past:], k, v))
    query_start = np.cumsum([0, *(new for _, new in lengths)], dtype=np.int32)
    batch = Batch(
        token_ids=np.zeros(query_start[-1], np.int32),
        positions=np.concatenate([np.arange(p, p + n, dtype=np.int32) for p, n in lengths]),
        query_start=query_start,
        past_lens=np.array([past for past, _ in lengths], np.int32),
        block_tables=tables,
        logit_rows=query_start[1:] - 1,
        attention_ends=np.concatenate([ends_of(*each) for each in lengths]),
    )
    return batch, torch.cat(fused), torch.cat(expected)


def split(layer, qkv):
    q, k, v = qkv.split([layer.heads, layer.kv_heads, layer.kv_heads], dim=1)
    return q, k, k[..., : layer.latent_size] if layer.latent_size else v


def check_attention(device, lengths, blocks=256, first_block=1):
    (layer,) = device.config.model.layers
    attention = PagedAttention(device)
    cache = attention.allocate(layer, blocks)
    batch, qkv, expected = step_with_history(device, cache, lengths, first_block)
    assert sum(part.nbytes for part in tensors_of(cache)) == blocks * attention.block_bytes(layer)
    fill_with_nan(cache, SCRATCH_BLOCK)
    attend = attention.attend_with_sinks if layer.sinks else attention.attend
    sinks = [sinks_of(layer, qkv)] if layer.sinks else []
    found = attend(layer, *split(layer, qkv), *sinks, cache, attention.plan(batch, None))
    assert_near(device, found, expected)


MIXED = [(0, 1), (0, 70), (140, 1), (37, 21), (15, 2), (16, 1)]


@pytest.mark.parametrize(
    ("dtype", "head_size", "heads", "kv_heads", "architecture"),
    [
        ("float32", 32, 4, 2, "gfx942"),
        ("float16", 64, 7, 1, "gfx1100"),
        ("bfloat16", 80, 2, 2, "gfx942"),
        ("float16", 96, 3, 1, "sm_86"),
        ("bfloat16", 128, 4, 1, "sm_90"),
        ("float16", 256, 2, 1, "gfx90a"),
        ("float16", 8, 24, 1, "sm_90"),
    ],
)
def test_a_mixed_batch(dtype, head_size, heads, kv_heads, architecture):
    check_attention(device_of(dtype, layer_of(heads, kv_heads, head_size), architecture), MIXED)


@pytest.mark.parametrize(
    "limits", [{"window": 1}, {"window": 5}, {"window": 130, "softcap": 1.5}], ids=str
)
def test_windows_and_capped_scores(limits):
    check_attention(device_of("float32", layer_of(2, 1, **limits)), MIXED)


def test_the_largest_tile_with_a_window_and_capped_scores():
    layer = layer_of(2, 1, 256, window=130, softcap=1.5)
    check_attention(device_of("bfloat16", layer, "sm_90"), MIXED)


@pytest.mark.parametrize(("dtype", "window"), [("float32", None), ("bfloat16", 20)])
def test_sinks_count_once_also_in_a_split_context(dtype, window):
    device = device_of(dtype, layer_of(4, 2, sinks=True, window=window))
    check_attention(device, [(0, 1), (140, 1), (37, 5), (0, 3)])


@pytest.mark.parametrize(
    ("dtype", "layer", "architecture"),
    [
        ("float16", layer_of(8, 1, 512), "sm_90"),
        ("bfloat16", layer_of(20, 1, 576, latent_size=512), "gfx942"),
        ("float32", layer_of(36, 2, 28, latent_size=24), "sm_90"),
    ],
    ids=["512", "latent", "latent-and-odd"],
)
def test_wide_and_latent_heads(dtype, layer, architecture):
    check_attention(device_of(dtype, layer, architecture), [(0, 1), (130, 1), (15, 3)], blocks=16)


def test_contexts_at_the_edges_of_splits():
    lengths = [(past, 1) for past in (127, 128, 255, 256, 1200)]
    device = device_of("float16", layer_of(2, 1))
    device.programs = 2048
    check_attention(device, lengths)


def test_a_context_that_needs_several_rounds_in_each_split():
    device = device_of("float16", layer_of(2, 1))
    device.programs = 1
    check_attention(device, [(700, 1), (3, 1)])


@pytest.fixture
def launches(monkeypatch):
    """For each launch of attention: the query blocks, and the splits of each one's context."""
    seen, attend = [], _attention.attend

    def recorded(*arguments):
        q_blocks, split = arguments[5], arguments[-1]
        seen.append((len(q_blocks.table), split.programs if split else 1))
        attend(*arguments)

    monkeypatch.setattr(_attention, "attend", recorded)
    return seen


@pytest.mark.parametrize(
    ("limits", "splits"), [({}, 3), ({"window": 515, "sinks": True}, 2)], ids=str
)
def test_a_short_prompt_on_a_long_context_is_split(launches, limits, splits):
    device = device_of("float16", layer_of(4, 1, **limits), "gfx942")
    device.programs = 2048
    # The first rows of a query block see nothing of its last split, and the reverse.
    check_attention(device, [(1000, 40), (3, 9)])
    assert launches == [(3, splits)]


def test_drafts_are_split_as_decoding_is(launches):
    device = device_of("float16", layer_of(4, 1, window=258, sinks=True))
    device.programs = 2048
    check_attention(device, [(126, 4), (300, 7), (0, 2), (130, 1)])
    assert launches == [(5, 3)]


@pytest.mark.parametrize(
    ("dtype", "kv_cache_dtype", "layer", "architecture"),
    [
        ("bfloat16", "fp8_e4m3", layer_of(4, 2, 80), "sm_90"),
        ("float32", "fp8_e4m3", layer_of(2, 1, window=130, softcap=1.5, sinks=True), "sm_80"),
        ("float16", "fp8_e5m2", layer_of(2, 1), "gfx1100"),
        ("float16", "fp8_e4m3", layer_of(4, 1, 48, latent_size=32), "gfx942"),
    ],
    ids=["in-hardware", "window-and-sinks", "e5m2", "latent"],
)
def test_an_fp8_cache(dtype, kv_cache_dtype, layer, architecture):
    device = device_of(dtype, layer, architecture, kv_cache_dtype)
    check_attention(device, [(140, 1), (7, 11), (15, 2)])


@pytest.mark.parametrize(
    ("layer", "kv_cache_dtype"),
    [
        (layer_of(1, 1, bidirectional=True), None),
        (layer_of(4, 1, window=5, bidirectional=True), "fp8_e5m2"),
    ],
    ids=["encoder", "window"],
)
def test_bidirectional_spans(layer, kv_cache_dtype):
    device = device_of("float16", layer, kv_cache_dtype=kv_cache_dtype)
    check_attention(device, [(0, 1), (0, 140), (37, 70), (0, 6), (15, 8)])


def test_the_keys_after_a_token_are_split_too(launches):
    device = device_of("float16", layer_of(4, 1, window=500, bidirectional=True))
    device.programs = 2048
    # Only with the rest of their span do these queries' first tokens see more than one split.
    check_attention(device, [(124, 8), (300, 1)])
    assert launches == [(3, 3)]


@pytest.mark.parametrize("name", FP8)
def test_fp8_has_torchs_codes_and_takes_any_magnitude(name):
    layer = layer_of(1, 1, 256)
    device = device_of("float32", layer, kv_cache_dtype=name)
    every = torch.arange(256, dtype=torch.uint8).view(FP8[name]).float().nan_to_num(0, 0, 0)
    rows = [every * 2.0**30, every * 2.0**-30, torch.randn(256), 0 * every, every, every]
    x = torch.stack(rows).unsqueeze(1).to(device.torch_device)
    x[4, 0, 5], x[5, 0, 5] = math.nan, math.inf
    cache = PagedAttention(device).allocate(layer, 1)
    write_kv(x, -x, cache, device.upload(np.arange(len(x), dtype=np.int32)))
    for codes, scales, sign in (
        (cache.keys, cache.key_scales, 1),
        (cache.values, cache.value_scales, -1),
    ):
        found = codes[0, 0].cpu().view(FP8[name]).float()
        assert found[0].equal(sign * every)
        assert found[1].equal(sign * every)
        assert found[2].equal(sign * in_fp8(x[2, 0], name)[0].float())
        assert not found[3].any()
        assert scales[0, 0, :3].equal(x[:3, 0].abs().amax(-1))
        assert scales[0, 0, 3:6].isnan().tolist() == [False, True, True]


def test_blocks_past_32_bit_offsets():
    # Only the pages that are used take memory on the host.
    first = 2**31 // (BLOCK * 256)
    device = device_of("float16", layer_of(1, 1, 256))
    check_attention(device, [(20, 1), (3, 4)], blocks=first + 3, first_block=first)


@pytest.mark.parametrize(
    ("shape", "batches"),
    [
        ({"query_len": 1}, [[(599, 1), (0, 1), (40, 1)], [(200, 1)]]),
        (
            {"query_len": 20, "total_tokens": 20},
            [[(505, 9), (0, 9), (140, 2)], [(0, 20)], [(3, 5), (0, 6), (9, 7)], [(20, 2)]],
        ),
    ],
    ids=["decode", "mixed"],
)
@pytest.mark.parametrize("bidirectional", [False, True])
def test_one_graph_serves_any_batch_of_its_bucket(shape, batches, bidirectional):
    layer = layer_of(4, 1, bidirectional=bidirectional)
    device = device_of("float16", layer)
    attention = PagedAttention(device)
    cache = attention.allocate(layer, 64)
    bucket = Bucket(sequences=3, context_len=600, logit_rows=3, **shape)
    device.programs = 8

    def step(qkv, meta):
        return attention.attend(layer, *split(layer, qkv), cache, meta)

    compiler = sdk.GraphCompiler(RerunGraph if SIMULATED else DeviceGraphs().new_graph)
    meta = attention.plan(sdk.scratch_batch([1] * 3, BLOCK), bucket)
    example = random(device, bucket.tokens, 6, 32), meta
    replay = compiler.compile(step, example, bucket, Path())
    for lengths in batches:
        batch, qkv, expected = step_with_history(device, cache, lengths)
        before = cache[0].clone()
        padded = torch.cat([qkv, random(device, bucket.tokens - len(qkv), 6, 32)])
        found = replay(padded, attention.plan(batch, bucket))
        assert_near(device, found[: len(qkv)], expected)
        assert found.isfinite().all()
        changed = cache[0].view(torch.int16) != before.view(torch.int16)
        assert changed[SCRATCH_BLOCK + 1 :].any(-1).sum() == len(qkv)


@pytest.fixture(params=TOLERANCES)
def ops(request):
    return TritonOps(device_of(request.param))


def assert_as_reference(ops, name, *arguments):
    before = [x.clone() if torch.is_tensor(x) else x for x in arguments]
    wide = [x.float() if torch.is_tensor(x) else x for x in before]
    found, expected = getattr(ops, name)(*arguments), getattr(sdk.TorchOps(ops.device), name)(*wide)
    pairs = [(found, expected)] if torch.is_tensor(found) else zip(found, expected, strict=True)
    for one, other in pairs:
        assert_near(ops.device, one, other)
    for argument, copy in zip(arguments, before, strict=True):
        assert not torch.is_tensor(argument) or argument.equal(copy)


@pytest.mark.parametrize("width", [48, 2500])
def test_norms(ops, width):
    x, residual, weight = (random(ops.device, *shape, width) for shape in ([3], [3], []))
    assert_as_reference(ops, "rms_norm", x * 300, weight, 1e-5)
    assert_as_reference(ops, "add_rms_norm", x, residual, weight, 0.5)


def test_bfloat16_is_rounded_to_nearest_even():
    ops = TritonOps(device_of("bfloat16"))
    x, residual = random(ops.device, 2, 3, 48)
    _, total = ops.add_rms_norm(x, residual, x[0], 1e-5)
    assert total.equal((x.float() + residual.float()).bfloat16())


def test_a_norm_of_each_head(ops):
    heads = random(ops.device, 5, 7, 80)[:, 2:5]
    assert_as_reference(ops, "rms_norm", heads, random(ops.device, 80), 1e-6)


@pytest.mark.parametrize(("head_size", "rotated"), [(64, 64), (96, 96), (128, 96), (80, 20)])
def test_rope(ops, head_size, rotated):
    q, k, _ = random(ops.device, 9, 10, head_size).split([6, 2, 2], dim=1)
    angles = random(ops.device, 9, rotated // 2).repeat(1, 2)
    assert_as_reference(ops, "rope", q, k, angles.cos(), angles.sin())


@pytest.mark.parametrize("tokens", [1, 50])
def test_routed_experts(ops, tokens):
    x, matrices = random(ops.device, tokens, 140), random(ops.device, 5, 70, 140) / 12
    bias, weights = random(ops.device, 5, 70), random(ops.device, tokens, 5).float().abs()
    # One expert has every token and one has none. The first token has a single expert.
    weights[:, 3], weights[:, 1] = 4, 0
    weights *= ops.top_k_mask(weights, 2) / 4
    weights[0] *= weights[0] == weights[0].max()
    products = x.float() @ matrices.float().mT + bias[:, None]
    expected = torch.einsum("te,eto->to", weights, products)
    matrices[1] = math.inf
    rows, routing = ops.dispatch(x, weights, 2)
    found = ops.combine(ops.expert_linear(rows, routing, matrices, bias), routing)
    assert_near(ops.device, found, expected)


@pytest.mark.parametrize("renormalize", [False, True])
def test_one_graph_serves_any_routing(renormalize):
    device = device_of("float16")
    ops, reference = TritonOps(device), sdk.TorchOps(device)
    matrices = random(device, 6, 48, 32) / 6, random(device, 6, 32, 24) / 6
    settings = 2, renormalize, "silu"
    compiler = sdk.GraphCompiler(RerunGraph if SIMULATED else DeviceGraphs().new_graph)
    example = random(device, 3, 32), random(device, 3, 6)
    bucket = Bucket(sequences=3, query_len=1, context_len=1, logit_rows=3)
    replay = compiler.compile(
        lambda x, logits: ops.experts(x, logits, *matrices, *settings), example, bucket, Path()
    )
    x, logits = random(device, 3, 32), random(device, 3, 6)
    expected = reference.experts(*(each.float() for each in (x, logits, *matrices)), *settings)
    logits[1] = math.nan
    assert_near(device, replay(x, logits)[::2], expected[::2])


@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "relu"])
def test_gated_activations(ops, kind):
    for width in (24, 1100):
        x = random(ops.device, 3, 2 * width)
        x[0, :2] = torch.tensor([-200, 200])
        assert_as_reference(ops, "gated_activation", x, kind)
