"""Pooling, bidirectional attention, input embeddings and LoRA, all in one model, on the worker."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from engine.contract import (
    Batch,
    CachePlan,
    Feature,
    Host,
    LayerSpec,
    LoraMatrices,
    LoraSpec,
    MemoryEstimate,
    ModelOutputs,
    ModelSource,
    ModelSpec,
    ModelStep,
    Weight,
    WeightSize,
    WorkerConfig,
)

WIDTH, OUTPUTS, VOCABULARY, LONGEST = 38, 21, 50, 320
BLOCKS = LONGEST // 32
SPEC = ModelSpec(
    architecture="Encoder",
    vocab_size=VOCABULARY,
    hidden_size=WIDTH,
    layers=(LayerSpec(heads=1, kv_heads=1, head_size=WIDTH, scale=0.2, bidirectional=True),),
    requires=frozenset(
        {Feature.POOLING, Feature.BIDIRECTIONAL_ATTENTION, Feature.INPUT_EMBEDDINGS, Feature.LORA}
    ),
    output_size=OUTPUTS,
    input_size=WIDTH,
    lora=LoraSpec(max_loras=2, max_rank=5),
)
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(0, 0.15, shape).astype(np.float32)


def low_rank(outputs, rank):
    return LoraMatrices(a=normal(rank, WIDTH), b=normal(rank, outputs).T)


PARTS = {"qkv": [WIDTH] * 3, "head": [OUTPUTS]}
WEIGHTS = {name: normal(sum(parts), WIDTH) for name, parts in PARTS.items()}
WEIGHTS["table"] = 6 * normal(VOCABULARY, WIDTH)
EMBEDDING = 6 * normal(1, WIDTH)
ADAPTERS = [
    {},
    {"qkv": [low_rank(WIDTH, 5), None, low_rank(WIDTH, 2)], "head": [low_rank(OUTPUTS, 3)]},
    {"head": [low_rank(OUTPUTS, 1)]},
]
# Each has its length and its slot. The second token of each has an input embedding.
SEQUENCES = [(90, 1), (LONGEST, 2), (2, 0), (33, 1)]


def build(ops):
    matrices = {
        name: ops.matrix(Weight(name=name, shape=x.shape, read=lambda x=x: torch.from_numpy(x)))
        for name, x in WEIGHTS.items()
    }
    targets = {name: ops.lora_target(name, WIDTH, parts) for name, parts in PARTS.items()}

    def linear(name, x, slots):
        return ops.add_lora(ops.linear(x, matrices[name], None), x, targets[name], slots)

    def run(inputs):
        x = ops.add(ops.embedding(inputs.token_ids, matrices["table"]), inputs.input_embeddings)
        q, k, v = ops.split_heads(linear("qkv", x, inputs.lora_slots), [1, 1, 1], WIDTH)
        x = ops.take_rows(inputs.attend(0, q, k, v), inputs.logit_rows)
        slots = ops.take_rows(inputs.lora_slots, inputs.logit_rows)
        return ModelOutputs(logits=linear("head", x, slots))

    return ModelStep(run)


def expected(length, slot):
    def linear(name, x):
        parts = ADAPTERS[slot].get(name, [None] * len(PARTS[name]))
        changes = [
            part.b @ part.a if part else np.zeros((width, WIDTH))
            for part, width in zip(parts, PARTS[name], strict=True)
        ]
        return x @ (WEIGHTS[name] + np.concatenate(changes)).T

    x = WEIGHTS["table"][np.arange(length) % VOCABULARY]
    x[1:2] += EMBEDDING
    q, k, v = np.split(linear("qkv", x), 3, axis=1)
    weights = np.exp(0.2 * q @ k.T)
    return linear("head", weights / weights.sum(1, keepdims=True) @ v)


def configured(folder, isa="auto", threads="1", spec=SPEC, **settings):
    from engine_native import NativePlatform

    platform = NativePlatform()
    probe = platform.probe(Host())
    config = WorkerConfig(
        max_model_len=LONGEST,
        max_num_seqs=4,
        max_num_batched_tokens=512,
        max_logit_rows=512,
        options={"isa": isa, "threads": threads},
        model=spec,
        probe=probe,
        capabilities=None,
        cache_dir=folder / "packed",
        **settings,
    )
    return platform, replace(config, capabilities=platform.capabilities(probe, spec, config))


def started(folder, build=build, **settings):
    platform, config = configured(folder, **settings)
    worker = platform.create_worker(config)
    budget = worker.load(ModelSource(spec=config.model, build=build, fingerprint="encoder"))
    worker.allocate(CachePlan(num_blocks=4 * BLOCKS))
    for slot in (1, 2):
        worker.load_lora(slot, ADAPTERS[1])  # To be replaced.
        worker.load_lora(slot, ADAPTERS[slot])
    return worker, budget


def outputs(worker, sequences):
    lengths, slots = np.array(sequences, np.int32).T.copy()
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    batch = Batch(
        token_ids=positions % VOCABULARY,
        positions=positions,
        query_start=starts,
        past_lens=np.zeros_like(lengths),
        block_tables=np.arange(len(lengths) * BLOCKS, dtype=np.int32).reshape(-1, BLOCKS),
        logit_rows=np.arange(starts[-1], dtype=np.int32),
        attention_ends=lengths.repeat(lengths),
        input_embeddings=EMBEDDING.repeat(len(lengths), axis=0),
        embedding_rows=starts[:-1] + 1,
        lora_slots=slots,
    )
    worker.forward(batch)
    return worker.read_outputs().result()


@pytest.mark.parametrize(
    ("dtype", "quantization", "tolerance"),
    [
        ("float32", None, 1e-5),
        ("float16", None, 2e-3),
        ("bfloat16", None, 2e-2),
        ("float16", "int8", 3e-2),
        ("float16", "int4", 0.25),
    ],
)
def test_results_are_right_and_the_same_alone_and_from_the_cache(
    tmp_path, dtype, quantization, tolerance
):
    from engine_native._kernels import supported_isas

    wanted = np.concatenate([expected(*sequence) for sequence in SEQUENCES])
    for isa in supported_isas():
        settings = {"isa": isa, "dtype": dtype, "quantization": quantization}
        together = outputs(started(tmp_path, threads="3", **settings)[0], SEQUENCES)
        assert np.linalg.norm(together - wanted) < tolerance * np.linalg.norm(wanted)
        cached, _ = started(tmp_path, build=None, **settings)
        alone = [outputs(cached, [sequence]) for sequence in SEQUENCES]
        np.testing.assert_array_equal(np.concatenate(alone), together)


def test_the_cache_leaves_memory_for_full_slots(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.sdk._host_memory._available_bytes", lambda held: (1 << 20) - held)

    def free_bytes(max_loras):
        spec = replace(SPEC, lora=LoraSpec(max_loras=max_loras, max_rank=5))
        return started(tmp_path, spec=spec, dtype="float32", memory_utilization=1)[1].free_bytes

    assert free_bytes(2) - free_bytes(3) == 4 * 5 * (7 * WIDTH + OUTPUTS)


def test_the_estimate_counts_slots_in_the_dtype_and_for_each_process(tmp_path):
    platform, config = configured(tmp_path, dtype="bfloat16")
    sizes = {"weight_bytes": 0, "working_bytes": 0, "block_bytes": (), "slot_bytes": 0}

    def estimate(*shapes):
        weights = tuple(WeightSize(shape=shape, is_matrix=False) for shape in shapes)
        plain = MemoryEstimate(device_bytes=None, on_host=True, weights=weights, **sizes)
        return platform.refine_memory_estimate(config, plain)

    without, with_slots = estimate((7,)), estimate((7,), (2, 5, 1000))
    assert without.weight_bytes == with_slots.weight_bytes == 4 * 7
    assert with_slots.working_bytes - without.working_bytes == 2 * 2 * 5 * 1000
