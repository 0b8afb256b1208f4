"""`ArrayWorker`, with arrays that cannot be written and a compiler that treats them as JAX does."""

import copy
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from engine import sdk
from engine.contract import (
    AttentionBackend,
    Batch,
    Bucket,
    CachePlan,
    Capabilities,
    ConvSpec,
    EngineError,
    LayerSpec,
    LoraMatrices,
    LoraSpec,
    ModelOutputs,
    ModelSource,
    ModelSpec,
    ModelStep,
    Probe,
    Sampling,
    Status,
    Weight,
    WorkerConfig,
)

from support.families import check_family, save_family
from support.plugins import cpu_variant, install_plugin

BLOCK, VOCAB = 4, 8
DECODE = Bucket(sequences=1, query_len=1, context_len=16, logit_rows=1)
PREFILL = Bucket(sequences=1, query_len=4, context_len=16, logit_rows=3)
SPEC = ModelSpec(
    architecture="Counting",
    vocab_size=VOCAB,
    hidden_size=VOCAB,
    layers=(LayerSpec(heads=1, kv_heads=1, head_size=VOCAB, scale=1, sinks=True),),
)
CONFIG = WorkerConfig(
    dtype="float32",
    max_model_len=16,
    max_num_seqs=1,
    max_num_batched_tokens=8,
    max_logit_rows=8,
    model=SPEC,
    probe=Probe(status=Status.READY),
    capabilities=Capabilities(
        dtypes=("float32",), block_size=BLOCK, buckets=(DECODE, PREFILL), static_shapes=True
    ),
    cache_dir=Path("cache"),
)


def immutable(array):
    array.flags.writeable = False
    return array


def build(ops):
    """A token's logit is the number of times that it has come so far, plus its sink."""
    table = ops.constant(Weight(name="table", shape=(VOCAB, VOCAB), read=lambda: torch.eye(VOCAB)))
    sinks = ops.constant(Weight(name="sinks", shape=(VOCAB,), read=lambda: torch.zeros(VOCAB)))

    def run(inputs):
        x = ops.take_rows(x=table, rows=inputs.token_ids)
        counts = inputs.attend_with_sinks(0, x, x, x, sinks)
        return ModelOutputs(logits=ops.take_rows(counts, inputs.logit_rows))

    return ModelStep(run)


class Ops:
    def constant(self, weight):
        return immutable(weight.read_numpy())

    def take_rows(self, x, rows):
        return x[rows]


class Summing(AttentionBackend):
    """For one sequence, whose blocks are 1, 2 and so on: the sum of the values so far."""

    def block_bytes(self, layer):
        return BLOCK * VOCAB * 4

    def allocate(self, layer, num_blocks):
        return [immutable(np.zeros((num_blocks * BLOCK, VOCAB), np.float32))]

    def plan(self, batch, bucket):
        return sdk.token_slots(batch, BLOCK, bucket)

    def attend(self, layer, q, k, v, cache, slots):
        raise AssertionError("the layer has sinks")

    def attend_with_sinks(self, layer, q, k, v, sinks, cache, slots):
        written = cache[0].copy()
        written[slots] = v
        cache[0] = immutable(written)
        return written[BLOCK:].cumsum(0)[slots - BLOCK] + sinks


class Donating(sdk.EagerCompiler):
    """`fn` sees copies of the arguments, and the caller's caches are gone after a call."""

    def __init__(self):
        self.compiled, self.shapes, self.other_weights = [], [], None

    def compile(self, fn, example_inputs, bucket, cache_dir):
        def run(weights, caches, inputs):
            self.shapes.append((bucket, [len(vector) for vector in inputs]))
            taken = copy.deepcopy(caches)
            for cache in caches:
                cache.clear()
            return fn(self.other_weights or copy.deepcopy(weights), taken, inputs)

        self.weights = [weakref.ref(w) for w in example_inputs[0] if not isinstance(w, dict)]
        self.compiled.append((fn, bucket, cache_dir))
        return run


def start(config=CONFIG):
    compiler = Donating()
    worker = sdk.ArrayWorker(config, Ops(), Summing(), compiler)
    budget = worker.load(ModelSource(spec=SPEC, build=build, fingerprint=""))
    assert budget.block_bytes == BLOCK * VOCAB * 4 < budget.free_bytes
    worker.allocate(CachePlan(num_blocks=5))
    return worker, compiler


def likeliest(worker, past, tokens, rows=1, **more):
    positions = np.arange(past, past + len(tokens), dtype=np.int32)
    batch = Batch(
        token_ids=np.int32(tokens),
        positions=positions,
        query_start=np.int32([0, len(tokens)]),
        past_lens=np.int32([past]),
        block_tables=np.int32([[1, 2, 3, 4]]),
        logit_rows=positions[-rows:] - past,
        **more,
    )
    worker.forward(batch)
    greedy = Sampling(
        temperature=np.zeros(rows, np.float32),
        min_p=np.zeros(rows, np.float32),
        top_k=np.zeros(rows, np.int32),
        top_p=np.ones(rows, np.float32),
        seeds=np.zeros(rows, np.uint64),
        forced_ids=np.full(rows, -1, np.int32),
    )
    return worker.sample(greedy).result().token_ids.tolist()


def test_a_cache_that_is_immutable_and_donated_keeps_what_was_written():
    worker, _ = start()
    assert likeliest(worker, 0, [5, 3, 3], rows=2) == [3, 3]
    assert likeliest(worker, 3, [6]) == [3]
    assert likeliest(worker, 4, [6, 6, 2]) == [6]


def test_the_step_uses_the_weights_that_it_is_given():
    worker, compiler = start()
    shifted, no_sinks = np.roll(np.eye(VOCAB), 1, axis=1), np.zeros(VOCAB)
    compiler.other_weights = [shifted, no_sinks]
    assert likeliest(worker, 0, [2]) == [3]
    compiler.other_weights = [shifted, 9 * np.eye(VOCAB)[7]]
    assert likeliest(worker, 1, [2]) == [7]


def test_after_close_no_weight_is_left_even_if_the_compiler_keeps_the_step():
    worker, compiler = start()
    weights = compiler.weights
    assert [weight().shape for weight in weights] == [(VOCAB, VOCAB), (VOCAB,)]
    compiler.other_weights = [weight() for weight in weights]
    likeliest(worker, 0, [2])
    compiler.other_weights = None
    worker.close()
    worker.close()
    assert [weight() for weight in weights] == [None, None]


def test_each_bucket_is_compiled_and_run_at_warm_up_and_batches_are_padded_to_one():
    worker, compiler = start()
    prefill, decode = (PREFILL, [4, 4, 3, 4]), (DECODE, [1, 1, 1, 1])
    assert compiler.shapes == [prefill, decode]
    likeliest(worker, 0, [1, 2])
    likeliest(worker, 2, [3])
    assert compiler.shapes[2:] == [prefill, decode]
    _, buckets, folders = zip(*compiler.compiled, strict=True)
    assert buckets == (PREFILL, DECODE)
    assert len(set(folders)) == 2 and {folder.parent for folder in folders} == {CONFIG.cache_dir}


def test_without_static_shapes_a_batch_that_fits_no_bucket_runs_unpadded():
    worker, compiler = start(
        replace(CONFIG, capabilities=replace(CONFIG.capabilities, static_shapes=False))
    )
    assert likeliest(worker, 0, [1, 2, 4, 4, 5]) == [4]
    assert compiler.shapes[-1] == (None, [5, 5, 1, 5])


def test_a_carried_token_is_the_one_that_the_last_step_chose():
    worker, _ = start()
    assert likeliest(worker, 0, [5]) == [5]
    assert likeliest(worker, 1, [1, 1], carried_rows=np.int32([0, -1])) == [5]


def test_recurrent_layers_without_a_recurrence_are_refused():
    model = replace(SPEC, states=(ConvSpec(channels=1, kernel_size=2),))
    with pytest.raises(EngineError, match="no `recurrence`"):
        sdk.ArrayWorker(replace(CONFIG, model=model), Ops(), Summing(), Donating())


def test_it_loads_no_torch():
    code = """
import sys
from engine.sdk import ArrayWorker, EagerCompiler, smallest_bucket
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


class AdaptedOps(Ops):
    def lora_target(self, name, inputs, outputs):
        self.target = {"products": immutable(np.zeros((2, inputs, *outputs), np.float32))}
        return self.target

    def add_lora(self, y, x, target, slots):
        assert target is not self.target, "it must come with the step's weights"
        return y + np.einsum("ti,tio->to", x, target["products"][slots])

    def load_lora(self, slot, adapter):
        (part,), products = adapter["only"], self.target["products"].copy()
        products[slot] = (part.b @ part.a).T
        self.target["products"] = immutable(products)


def test_embeddings_and_an_adapter_reach_the_rows_that_are_pooled():
    def build(ops):
        target = ops.lora_target("only", 2, [2])

        def run(inputs):
            x = inputs.input_embeddings
            rows = ops.add_lora(x, x, target, inputs.lora_slots)
            return ModelOutputs(logits=ops.take_rows(rows, inputs.logit_rows))

        return ModelStep(run)

    spec = replace(SPEC, output_size=2, input_size=2, lora=LoraSpec(max_loras=1, max_rank=1))
    compiler = Donating()
    worker = sdk.ArrayWorker(replace(CONFIG, model=spec), AdaptedOps(), Summing(), compiler)
    worker.load(ModelSource(spec=spec, build=build, fingerprint=""))
    worker.allocate(CachePlan(num_blocks=5))
    worker.load_lora(1, {"only": [LoraMatrices(a=np.float32([[1, 1]]), b=np.float32([[10], [0]]))]})
    batch = replace(
        sdk.scratch_batch([3], BLOCK, logit_rows=2),
        input_embeddings=np.float32([[1, 2]]),
        embedding_rows=np.int32([2]),
    )
    for slots, last in (np.int32([1]), [31, 2]), (None, [1, 2]):
        worker.forward(replace(batch, lora_slots=slots))
        assert worker.read_outputs().result().tolist() == [[0, 0], last]


# Torch's tensors stand for any other, since the sdk has every op and recurrent layer for them.
EVERY_FEATURE = """
def capabilities(self, probe, model, config):
    offered = super().capabilities(probe, model, config)
    return replace(offered, features=offered.features - {Feature.TORCH_MODULES})

def create_worker(self, config):
    from engine import sdk
    device = sdk.TorchDevice(config)

    class Worker(sdk.ArrayWorker):
        def upload(self, array):
            return device.upload(array)

        upload_embeddings = upload

    parts = sdk.TorchOps(device), sdk.ReferenceAttention(device), sdk.EagerCompiler()
    return Worker(config, *parts, recurrence=sdk.TorchRecurrence(device))
"""


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5", "nemotron_h"])
def test_later_ops_and_recurrent_layers_get_their_weights(tmp_path, plugin_folder, family):
    install_plugin(plugin_folder, "arrays", cpu_variant(EVERY_FEATURE))
    check_family(save_family(tmp_path / "model", family), "arrays")
