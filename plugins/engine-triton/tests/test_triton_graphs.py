"""Whether whole models could be captured in graphs. No GPU is involved, and nothing is computed.

The models run on torch's `meta` device, whose tensors have no values. So whatever would wait for a
GPU, or take its shape from data, fails there.
"""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from engine import sdk
from engine.contract import CachePlan, Compiler, Feature
from engine.models.source import model_source
from engine_triton._attention import PagedAttention
from engine_triton._device import SimulatedGpu
from engine_triton._worker import GpuWorker

from support.families import FAMILIES, definition_of, plan, published
from support.pooling import save_pooling_model
from support.vision import save_vision_model

# (past, new) for each sequence.
DECODES = [[(0, 1)], [(255, 1)], [(40, 1), (3, 1)], [(17, 1), (200, 1), (0, 1)]]
MIXED = [[(0, 10)], [(100, 9), (30, 1)], [(7, 3), (60, 4), (0, 2)]]


class MetaGpu(SimulatedGpu):
    torch_device = torch.device("meta")
    programs = 2048

    def select(self):
        pass

    def cache_bytes(self, block_bytes, run_largest_step):
        return 0


class Recording(TorchDispatchMode):
    """What a graph would hold: each op and kernel, with its shapes and its host values."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def note(self, name, arguments):
        for leaf in tree_leaves(arguments):
            # torch passes a tensor of no dimensions by value.
            assert not torch.is_tensor(leaf) or leaf.is_meta or not leaf.dim(), f"{name} uploads"
        self.launches.append((name, tree_map_only(torch.Tensor, describe, arguments)))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.note(str(func), (args, kwargs))
        return func(*args, **kwargs or {})


def describe(tensor):
    return (tensor.shape, tensor.stride(), tensor.dtype) if tensor.is_meta else tensor.item()


class SameLaunches(Compiler):
    """Each step must launch just what its bucket's example did."""

    def __init__(self, monkeypatch):
        self.monkeypatch, self.replayed = monkeypatch, []

    def record(self, fn, inputs):
        def launch(kernel, *args, **kwargs):
            recording.note(kernel.__name__, (args, kwargs))

        self.monkeypatch.setattr(triton.JITFunction, "run", launch)
        with Recording() as recording:
            return fn(*inputs), recording.launches

    def compile(self, fn, example_inputs, bucket, cache_dir):
        captured = []

        def replay(*inputs):
            result, launches = self.record(fn, inputs)
            if not captured:  # The worker runs the example first.
                captured.extend(launches)
            assert bucket is None or launches == captured
            self.replayed.append(bucket)
            return result

        return replay

    def fingerprint(self):
        return ""


def batch_of(lengths, model):
    batch = sdk.scratch_batch([new for _, new in lengths], 16)
    pasts = np.array([past for past, _ in lengths], np.int32)
    width = -(-int((pasts + batch.query_lens).max()) // 16)
    slots = np.arange(1, len(lengths) + 1, dtype=np.int32) if model.states else None
    if model.input_size:
        rows = batch.query_start[:-1]
        embeddings = np.ones((len(rows), model.input_size), np.float32)
        batch = replace(batch, input_embeddings=embeddings, embedding_rows=rows)
    return replace(
        batch,
        attention_ends=np.repeat(pasts + batch.query_lens, batch.query_lens),
        lora_slots=np.arange(len(lengths), dtype=np.int32) % 2,
        past_lens=pasts,
        positions=batch.positions + np.repeat(pasts, batch.query_lens),
        block_tables=np.ones((len(lengths), width), np.int32),
        read_slots=slots,
        write_slots=slots,
    )


@pytest.mark.parametrize(
    ("family", "features", "settings"),
    [
        ("gpt_oss", {Feature.ATTENTION_SINKS, Feature.CACHE_GROUPS, Feature.ROUTED_EXPERTS}, {}),
        ("deepseek_v3", {Feature.LATENT_ATTENTION}, {"kv_cache_dtype": "fp8_e4m3"}),
        ("gemma4", {Feature.CACHE_GROUPS}, {}),
        ("qwen3_5_moe", {Feature.CAUSAL_CONV, Feature.GATED_DELTA_RULE}, {}),
        ("nemotron_h", {Feature.SELECTIVE_SCAN}, {}),
        ("phi3", {Feature.ROPE_POSITIONS}, {}),
    ],
)
def test_a_graph_holds_all_of_a_step(tmp_path, monkeypatch, family, features, settings):
    if family == "phi3":
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
        stored = {"model_type": family, "num_attention_heads": 4, **sizes, **FAMILIES[family]}
    else:
        stored = published(family, **{"global_head_dim": 512} if family == "gemma4" else {})
    (tmp_path / "config.json").write_text(json.dumps(stored))
    config = plan(tmp_path, "cuda", True, max_model_len=256, max_num_seqs=3, **settings)
    model = config.model
    assert features <= model.requires
    assert family != "gemma4" or max(layer.head_size for layer in model.layers) == 512
    check_graphs(definition_of(tmp_path), config, monkeypatch)


@pytest.mark.parametrize("kind", ["classifier", "images and adapters"])
def test_a_graph_holds_spans_input_embeddings_and_adapters(tmp_path, monkeypatch, kind):
    if kind == "classifier":
        model = save_pooling_model(tmp_path, labels=1, max_position_embeddings=256)
        definition = definition_of(model)
        needs, settings = {Feature.POOLING}, {}
    else:
        model = save_vision_model(tmp_path, "gemma3")
        definition = replace(definition_of(model), takes_images=True)
        needs, settings = {Feature.INPUT_EMBEDDINGS, Feature.LORA}, {"enable_lora": True}
    monkeypatch.setattr("support.families.definition_of", lambda _: definition)
    config = plan(model, "cuda", True, max_model_len=256, max_num_seqs=3, **settings)
    assert {*needs, Feature.BIDIRECTIONAL_ATTENTION} <= config.model.requires
    check_graphs(definition, config, monkeypatch)


def check_graphs(definition, config, monkeypatch):
    model, device, compiler = config.model, MetaGpu(config), SameLaunches(monkeypatch)
    worker = GpuWorker(device, PagedAttention(device), compiler)
    budget = worker.load(model_source(definition, None, 256, config=config))
    others = (2,) * len(budget.group_block_bytes)
    worker.allocate(CachePlan(num_blocks=2, group_blocks=others, num_slots=4))
    compiler.replayed.clear()
    batches = DECODES if model.states else DECODES + MIXED
    for lengths in batches:
        worker.forward(batch_of(lengths, model))
    assert len(compiler.replayed) == len(batches)
    assert set(compiler.replayed) == set(config.capabilities.buckets)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x.bincount(),
        lambda x: torch.arange(3).to(x.device),
    ],
    ids=["item", "tolist", "mask", "bincount", "upload"],
)
def test_the_recording_refuses_what_a_graph_would(fault):
    x = torch.zeros(3, dtype=torch.int32, device="meta")
    refused = pytest.raises((RuntimeError, AssertionError), match=r"(?i)meta|nonzero|uploads")
    with refused, Recording():
        fault(x)
