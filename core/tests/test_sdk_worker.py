"""`TorchWorker` and `ReferenceAttention` on the features of 1.1, with models made by hand."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from engine import sdk
from engine.contract import (
    SCRATCH_BLOCK,
    Batch,
    CachePlan,
    Capabilities,
    ConvSpec,
    Feature,
    LayerSpec,
    ModelOutputs,
    ModelSource,
    ModelSpec,
    ModelStep,
    Probe,
    Status,
    WorkerConfig,
)

BLOCK, LENGTH = 4, 60
FULL = LayerSpec(heads=4, kv_heads=2, head_size=8, scale=0.4)
WINDOW = replace(FULL, window=6, cache_group=1)
LATENT = replace(FULL, kv_heads=1, latent_size=5)


class Watching(sdk.EagerCompiler):
    def compile(self, fn, example_inputs, bucket, cache_dir):
        self.arguments = len(example_inputs)
        return fn


def start(run, layers, dtype="float32", num_blocks=32, **more):
    spec = ModelSpec(architecture="Test", vocab_size=8, hidden_size=8, layers=layers, **more)
    config = WorkerConfig(
        dtype=dtype,
        max_model_len=LENGTH,
        max_num_seqs=2,
        max_num_batched_tokens=LENGTH,
        max_logit_rows=2,
        model=spec,
        probe=Probe(status=Status.READY),
        capabilities=Capabilities(dtypes=(dtype,), block_size=BLOCK),
        cache_dir=Path(),
    )

    class Measuring(sdk.TorchDevice):
        def cache_bytes(self, block_bytes, run_largest_step):
            run_largest_step()
            return super().cache_bytes(block_bytes, run_largest_step)

    class Keeping(sdk.ReferenceAttention):
        def allocate(self, layer, num_blocks):
            caches.append(super().allocate(layer, num_blocks))
            return caches[-1]

    def step(inputs):
        return ModelOutputs(logits=run(inputs)[inputs.logit_rows])

    device, compiler, caches = Measuring(config), Watching(), []
    worker = sdk.TorchWorker(device, Keeping(device), compiler)
    budget = worker.load(ModelSource(spec=spec, build=lambda _: ModelStep(step), fingerprint=""))
    others = (16,) * len(budget.group_block_bytes)
    worker.allocate(CachePlan(num_blocks=num_blocks, group_blocks=others, num_slots=3))
    for part in (part for cache in caches for part in cache):
        part.fill_(torch.nan)
    return worker, budget, compiler


def batch_of(start, end, **more):
    positions = np.arange(start, end, dtype=np.int32)
    return Batch(
        token_ids=positions,
        positions=positions,
        query_start=np.int32([0, end - start]),
        past_lens=np.int32([start]),
        block_tables=31 - np.arange(-(-end // BLOCK), dtype=np.int32)[None],
        logit_rows=np.int32([end - start - 1]),
        **more,
    )


def dense_attention(layer, q, k, v, sinks, ends=None):
    k, v = (x.float().repeat_interleave(layer.heads // layer.kv_heads, 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * layer.scale
    if layer.softcap:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    distance = torch.arange(len(k))[:, None] - torch.arange(len(k))
    later = torch.arange(len(k)) >= ends[:, None] if layer.bidirectional else distance < 0
    scores[:, later | (distance >= (layer.window or len(k)))] = -torch.inf
    if layer.sinks:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(-1, len(q), 1)], dim=-1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v).flatten(1)


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 5e-2)])
def test_sinks_latent_layers_spans_and_freed_windows(monkeypatch, tiled, dtype, tolerance):
    if tiled:
        monkeypatch.setattr("engine.sdk._attention._MAX_UNTILED_DECODE", 2)
        monkeypatch.setattr("engine.sdk._attention._MAX_UNTILED_PREFILL", 2)
        monkeypatch.setattr("engine.sdk._tiled_attention._TILE", 8)
    with_sinks = [replace(layer, sinks=True) for layer in (FULL, WINDOW, LATENT)]
    layers = (FULL, WINDOW, LATENT, *with_sinks, replace(WINDOW, sinks=True, softcap=2.0))
    layers += tuple(replace(layer, bidirectional=True) for layer in layers)
    ends = torch.arange(1, LENGTH + 1, dtype=torch.int32)
    for first, end in [(0, 19), (23, 26), (26, 44), (50, 60)]:
        ends[first:end] = end
    torch.manual_seed(0)
    q, k, v = torch.randn(LENGTH, 8, 8).to(getattr(torch, dtype)).split([4, 2, 2], dim=1)
    sinks, found = torch.tensor([-9.0, 0.0, 1.5, 4.0], dtype=q.dtype), {}

    def qkv(layer):
        return (q, k[:, :1], k[:, :1, :5]) if layer.latent_size else (q, k, v)

    def run(inputs):
        for index, layer in enumerate(layers):
            new = [x[inputs.positions] for x in qkv(layer)]
            attend = inputs.attend_with_sinks if layer.sinks else inputs.attend
            found[layer] = attend(index, *new, *[sinks] * layer.sinks)
        return found[FULL]

    worker, budget, _ = start(run, layers, dtype)
    keys = BLOCK * 8 * q.element_size()
    assert (budget.block_bytes, budget.group_block_bytes) == (20 * keys, (24 * keys,))
    for first, end in [(0, 19), (19, 20), (20, 21), (21, 45), (45, 46), (46, 60)]:
        table = 1 + np.arange(-(-end // BLOCK), dtype=np.int32)[None]
        table[:, : max(0, first - 5) // BLOCK] = SCRATCH_BLOCK
        spans = ends[first:end].numpy() if end - first > 1 else None
        worker.forward(batch_of(first, end, group_tables=(table,), attention_ends=spans))
        for layer in layers:
            expected = dense_attention(layer, *qkv(layer), sinks, ends)[first:end]
            torch.testing.assert_close(found[layer].float(), expected, atol=tolerance, rtol=0)


def test_an_encoders_prompts_of_many_lengths_are_attended_in_few_calls(monkeypatch):
    layer, lengths, calls = replace(FULL, bidirectional=True), np.arange(1, 61), []
    torch.manual_seed(0)
    qkv = torch.randn(lengths.sum(), 8, 8)

    def run(inputs):
        return inputs.attend(0, *qkv[inputs.token_ids].split([4, 2, 2], dim=1))

    def counted(*arguments, attend=torch.nn.functional.scaled_dot_product_attention, **keywords):
        calls.append(1)
        return attend(*arguments, **keywords)

    worker, _, _ = start(run, (layer,), num_blocks=901, output_size=32)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counted)
    tokens = np.arange(len(qkv), dtype=np.int32)
    batch = replace(
        sdk.scratch_batch(lengths.tolist(), BLOCK),
        token_ids=tokens,
        logit_rows=tokens,
        block_tables=np.arange(1, 901, dtype=np.int32).reshape(60, -1),
        attention_ends=lengths.repeat(lengths).astype(np.int32),
    )
    worker.forward(batch)
    assert len(calls) == 8
    expected = [
        dense_attention(layer, *own.split([4, 2, 2], dim=1), None, torch.tensor([len(own)]))
        for own in qkv.split(lengths.tolist())
    ]
    np.testing.assert_allclose(worker.read_outputs().result(), torch.cat(expected), atol=1e-5)


def test_rope_positions_and_slots_reach_the_model():
    seen = []

    def run(inputs):
        x = inputs.rope_positions.float()[:, None]
        seen.append(inputs.recur.causal_conv(0, x, torch.tensor([[1000.0, 1.0]]), None))
        return x

    requires = frozenset({Feature.ROPE_POSITIONS, Feature.CAUSAL_CONV})
    states = (ConvSpec(channels=1, kernel_size=2),)
    worker, budget, _ = start(run, (FULL,), requires=requires, states=states)
    assert budget.slot_bytes == 4
    one, two = np.int32([1]), np.int32([2])
    worker.forward(batch_of(0, 3, read_slots=one, write_slots=one))
    worker.forward(batch_of(3, 4, read_slots=one, write_slots=two, rope_positions=np.int32([53])))
    assert [each.flatten().tolist() for each in seen[-2:]] == [[0, 1, 1002], [2053]]


def test_a_model_of_1_0_is_compiled_with_the_arguments_of_1_0():
    _, budget, compiler = start(lambda inputs: inputs.positions.float()[:, None], (FULL,))
    assert compiler.arguments == 4
    assert (budget.group_block_bytes, budget.slot_bytes) == ((), 0)
