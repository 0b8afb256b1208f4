"""The worker on a tiny decoder: results, precision, fusion and the cache on disk."""

import logging
import os
import zlib
from collections import Counter
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from engine import sdk
from engine.contract import (
    Batch,
    CachePlan,
    EngineError,
    LayerSpec,
    LoraMatrices,
    LoraSpec,
    ModelOutputs,
    ModelSource,
    ModelStep,
    Sampling,
    Weight,
)
from engine_openvino._openvino import ov

PROMPT = list(range(3, 43))


class Decoder:
    """Random weights, of which it counts the reads."""

    def __init__(self, config, name="tiny", stored=torch.bfloat16):
        self.spec, self.name, self.stored, self.reads = config.model, name, stored, 0
        self.source = ModelSource(spec=self.spec, build=self.build, fingerprint=name)

    def weight(self, name, *shape):
        def read():
            self.reads += 1
            generator = torch.Generator().manual_seed(zlib.crc32(f"{self.name}{name}".encode()))
            return (torch.randn(shape, generator=generator) * 0.3).to(self.stored)

        return Weight(name=name, shape=shape, read=read)

    def build(self, ops):
        table = ops.matrix(self.weight("table", 96, 64))
        cos, sin = (ops.constant(self.weight(name, 512, 16)) for name in ("cos", "sin"))
        norm = ops.constant(self.weight("norm", 64))
        matrices = [
            [ops.matrix(self.weight(f"{name}{index}", 128, 64)) for name in ("qkv", "gate_up")]
            for index in range(len(self.spec.layers))
        ]

        def forward(token_ids, positions, logit_rows, attend):
            x = ops.embedding(token_ids, table)
            angles = ops.take_rows(cos, positions), ops.take_rows(sin, positions)
            for index, (qkv, gate_up) in enumerate(matrices):
                fused = ops.linear(ops.rms_norm(x, norm, 1e-5), qkv, None)
                q, k, v = ops.split_heads(fused, (4, 2, 2), 16)
                h, x = ops.add_rms_norm(attend(index, *ops.rope(q, k, *angles), v), x, norm, 1e-5)
                x = ops.add(x, ops.gated_activation(ops.linear(h, gate_up, None), "silu"))
            return ops.linear(ops.take_rows(x, logit_rows), table, None)

        return forward


def ints(values):
    return np.array(values, np.int32)


def step(worker, tokens, past=0, carried_rows=None):
    worker.forward(
        Batch(
            token_ids=ints(tokens),
            positions=ints(range(past, past + len(tokens))),
            query_start=ints([0, len(tokens)]),
            past_lens=ints([past]),
            block_tables=ints([[3, 1]]),
            logit_rows=ints([len(tokens) - 1]),
            carried_rows=carried_rows,
        )
    )
    zero = np.zeros(1, np.float32)
    sampling = Sampling(
        temperature=zero,
        min_p=zero,
        top_k=ints([0]),
        top_p=zero + 1,
        seeds=np.zeros(1, np.uint64),
        forced_ids=ints([-1]),
        top_logprobs=5,
    )
    return worker.sample(sampling).result()


def generate(worker):
    """The logprobs of a prompt's step and of three more, each on the token that it carries."""
    results = [step(worker, PROMPT)]
    results += [step(worker, [0], len(PROMPT) + n, carried_rows=ints([0])) for n in range(3)]
    return np.concatenate([result.top_logprobs for result in results])


@pytest.fixture
def start(platform):
    workers = []

    def start(config, model=None, worker=None, num_blocks=4):
        workers.append(worker or platform.create_worker(config))
        workers[-1].load((model or Decoder(config)).source)
        workers[-1].allocate(CachePlan(num_blocks=num_blocks))
        return workers[-1]

    yield start
    for worker in reversed(workers):
        worker.close()


def runtime_nodes(worker):
    nodes = worker._step.compiled.get_runtime_model().get_ops()
    return [(node.get_rt_info()["layerType"].value, node) for node in nodes]


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-4), ("float16", 2e-2), ("bfloat16", 0.2)]
)
def test_generation_matches_reference(dtype, tolerance, stored, configure, start):
    layer = LayerSpec(heads=4, kv_heads=2, head_size=16, scale=0.25)
    config = configure(dtype, layers=(replace(layer, window=9), layer))
    model = Decoder(config, stored=stored)
    device = sdk.TorchDevice(replace(config, dtype="float32"))
    reference = sdk.TorchWorker(device, sdk.ReferenceAttention(device), sdk.EagerCompiler())
    expected = generate(start(config, model, reference))
    np.testing.assert_allclose(generate(start(config, model)), expected, atol=tolerance)


@pytest.mark.parametrize(
    ("dtype", "stored", "weights", "cache"),
    [
        ("float32", torch.float32, "f32", "f32"),
        ("float32", torch.bfloat16, "bf16", "f32"),
        ("float16", torch.float32, "f16", "f16"),
        ("float16", torch.bfloat16, "bf16", "f16"),
    ],
)
def test_precision_is_what_the_log_says(dtype, stored, weights, cache, configure, start, caplog):
    caplog.set_level(logging.INFO, "engine.openvino")
    config = configure(dtype)
    for _cold_then_cached in range(2):
        worker = start(config, Decoder(config, stored=stored))
        compiled = worker._step.compiled
        assert compiled.get_property("INFERENCE_PRECISION_HINT") == ov.Type.f32
        assert compiled.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE") == 0
        caches = [port for port in compiled.inputs if len(port.get_partial_shape()) == 4]
        assert [port.get_element_type().get_type_name() for port in caches] == [cache] * 4
        products = [node for kind, node in runtime_nodes(worker) if kind == "FullyConnected"]
        assert [n.input(1).get_element_type().get_type_name() for n in products] == [weights] * 5
        lookups = [node for kind, node in runtime_nodes(worker) if kind == "Gather"]
        (table,) = (n.input(0) for n in lookups if n.input(0).get_partial_shape()[0] == 96)
        assert table.get_element_type().get_type_name() == weights
    assert f"activations f32, KV cache {cache}" in caplog.text


def test_norms_and_rope_are_fused_and_nothing_is_converted(configure, start):
    kinds = Counter(kind for kind, _ in runtime_nodes(start(configure("float16"))))
    assert (kinds["RMS"], kinds["RoPE"], kinds["PagedAttention"]) == (4, 4, 2)
    assert not kinds.keys() & {"Convert", "Reorder", "Concatenation", "Transpose"}


def test_an_unused_kv_cache_takes_no_memory(configure, start):
    worker = start(configure())
    before = psutil.Process().memory_info().rss
    worker.allocate(CachePlan(num_blocks=1 << 16))  # 1 GiB
    generate(worker)
    assert psutil.Process().memory_info().rss - before < 64 << 20


def test_close_gives_torch_its_threads_back(configure, start, platform):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        platform.create_worker(configure()).close()
        worker = start(configure())
        assert torch.get_num_threads() == 1
        worker.close()
        worker.close()
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)


def test_a_cache_hit_reads_no_weights(configure, start):
    config = configure()
    expected, again = generate(start(config)), Decoder(config)
    np.testing.assert_array_equal(generate(start(config, again)), expected)
    assert again.reads == 0


@pytest.mark.parametrize(("dtype", "name"), [("float16", "tiny"), ("float32", "other")])
def test_another_precision_or_model_misses(dtype, name, configure, start):
    start(configure())
    model = Decoder(configure(), name)
    start(configure(dtype), model)
    assert model.reads > 0


def test_a_cached_graph_takes_adapters_and_input_embeddings(configure, start):
    plain, rng, builds = configure(layers=()), np.random.default_rng(0), []
    matrix, rows, a, b = (rng.random(s, np.float32) for s in [(5, 4), (2, 4), (2, 4), (3, 2)])

    def build(ops):
        builds.append(ops)
        placed = ops.matrix(Weight(name="w", shape=(5, 4), read=lambda: torch.tensor(matrix)))
        target = ops.lora_target("layers.0.q,kv", 4, [2, 3])

        def run(inputs):
            x = inputs.input_embeddings
            y = ops.add_lora(ops.linear(x, placed, None), x, target, inputs.lora_slots)
            return ModelOutputs(logits=ops.take_rows(y, inputs.logit_rows))

        return ModelStep(run)

    batch = replace(
        sdk.scratch_batch([1, 1, 1], 32),
        input_embeddings=rows,
        embedding_rows=ints([0, 2]),
        lora_slots=ints([2, 2, 1]),
    )
    expected = np.stack([rows[0], 0 * rows[0], rows[1]]) @ matrix.T
    expected[0, 2:] += b @ a @ rows[0]
    for max_loras, built in [(2, 1), (2, 1), (3, 2)]:
        lora = LoraSpec(max_loras=max_loras, max_rank=4)
        spec = replace(plain.model, output_size=5, input_size=4, lora=lora)
        model = SimpleNamespace(source=ModelSource(spec=spec, build=build, fingerprint=""))
        worker = start(replace(plain, model=spec), model)
        worker.load_lora(2, {"layers.0.q,kv": [None, LoraMatrices(a=a, b=b)]})
        worker.forward(batch)
        np.testing.assert_allclose(worker.read_outputs().result(), expected, rtol=1e-5)
        assert len(builds) == built


def test_the_kv_cache_leaves_memory_for_the_lora_slots(configure, platform, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1 << 20))
    plain = configure(layers=(), memory_utilization=1)
    lora = LoraSpec(max_loras=2, max_rank=8)
    spec = replace(plain.model, output_size=4, input_size=4, lora=lora)

    def build(ops):
        target = ops.lora_target("layer", 4, [4])

        def run(inputs):
            x = inputs.input_embeddings
            y = ops.add_lora(x, x, target, inputs.lora_slots)
            return ModelOutputs(logits=ops.take_rows(y, inputs.logit_rows))

        return ModelStep(run)

    with closing(platform.create_worker(replace(plain, model=spec))) as worker:
        budget = worker.load(ModelSource(spec=spec, build=build, fingerprint=""))
    assert budget.free_bytes == (1 << 20) - 4 * 2 * 8 * (4 + 4)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["model.xml", "model.bin", "runtime_info.json", "checksums"])
@pytest.mark.parametrize("damage", [flip_a_bit, os.unlink, lambda path: os.truncate(path, 9)])
def test_a_damaged_entry_is_rebuilt(name, damage, configure, start, caplog):
    config = configure()
    worker = start(config)
    expected = generate(worker)
    worker.close()
    damage(*config.cache_dir.glob(f"*/*/{name}"))
    for rebuilds in (True, False):
        model = Decoder(config)
        np.testing.assert_array_equal(generate(start(config, model)), expected)
        assert bool(model.reads) == rebuilds
    assert caplog.text.count("Building the model again") == 1


def test_an_unwritable_cache_folder_only_warns(configure, start, caplog):
    config = configure()
    expected = generate(start(config))
    (blocked := config.cache_dir / "file").touch()
    np.testing.assert_array_equal(generate(start(replace(config, cache_dir=blocked))), expected)
    assert "cannot be written" in caplog.text


def test_only_the_recently_used_entries_are_kept(configure, start):
    config = configure()
    (foreign := config.cache_dir / ("0" * 32) / "another-platform").mkdir(parents=True)

    def is_cached(name):
        model = Decoder(config, name)
        start(config, model)
        return model.reads == 0

    assert [name for name in "abcdaeacb" if is_cached(name)] == ["a", "a", "c"]
    assert len(list(config.cache_dir.iterdir())) == 4 + 1
    assert foreign.exists()


def test_a_missing_gpu_is_an_error(configure, start):
    if any(name.startswith("GPU") for name in ov.Core().available_devices):
        pytest.skip("this machine has a GPU")
    with pytest.raises(EngineError, match=r"finds no GPU.*device=CPU"):
        start(configure(device="GPU"))


def test_an_incompatible_paged_attention_operator_is_an_error(configure, start, monkeypatch):
    monkeypatch.setattr("engine_openvino._attention._LAST_INPUTS", {})
    with pytest.raises(EngineError, match="incompatible PagedAttention"):
        start(configure())


def test_a_step_that_openvino_left_unfinished_is_an_error(configure, start):
    worker = start(configure())
    worker._step = lambda *_: np.empty((0, 96), np.float32)
    with pytest.raises(EngineError, match=r"0 rows of logits, not 1.*ONEDNN_"):
        step(worker, PROMPT)
