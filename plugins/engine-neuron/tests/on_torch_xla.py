"""The plugin on real torch-xla, on its CPU device. `nox -s neuron_xla` runs this file.

Its name keeps it out of the other runs, whose torch is too new for torch-xla.
"""

import re

import pytest
import torch

from engine import LLM, SamplingParams
from engine.contract import EngineError
from engine_neuron._attention import StaticAttention
from engine_neuron._xla import XlaCompiler, XlaDevice

from support.families import save_family
from support.models import SMOL, assert_matches, load_reference, save_tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=2, prompt_logprobs=1)
PROMPTS = ["a", "Three of these", "A prompt that takes more than one chunk, and three blocks. " * 2]
FAMILIES = {
    "llama": {},
    "gemma3_text": {"head_dim": 24, "sliding_window": 9, "sliding_window_pattern": 2},
    "mixtral": {"num_local_experts": 4},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64, "dropout": 0.0},
}


@pytest.fixture
def device(configure):
    device = XlaDevice(configure(packages={"torch-xla": "2.9.0"}))
    assert device.xla.__version__.startswith("2.9.")
    device.xla.debug.metrics.clear_all()
    return device


@pytest.mark.parametrize("family", FAMILIES)
def test_one_graph_a_bucket_with_the_cache_in_place(
    device, simulated_here, tmp_path, monkeypatch, family
):
    xla, caches, graphs = device.xla, [], set()
    allocate, compile_step = StaticAttention.allocate, XlaCompiler.compile

    def watched_allocate(*arguments):
        cache = allocate(*arguments)
        caches.extend(cache)
        return cache

    def watched_compile(compiler, fn, *arguments):
        def watched(*inputs):
            logits = fn(*inputs)
            graphs.add(xla._XLAC._get_xla_tensors_hlo([logits, *caches]))
            return logits

        return compile_step(compiler, watched, *arguments)

    def compilations():
        return xla.debug.metrics.metric_data("CompileTime")[0]

    def buffers():
        xla.core.xla_model.wait_device_ops()
        return [xla._XLAC._unsafe_buffer_pointer(cache) for cache in caches]

    monkeypatch.setattr(StaticAttention, "allocate", watched_allocate)
    monkeypatch.setattr(XlaCompiler, "compile", watched_compile)
    model = save_tiny_model(tmp_path / "model", family, **FAMILIES[family])
    options = {"context_buckets": "64", "token_buckets": "24", "batch_buckets": "4"}
    with simulated_here(model, max_model_len=160, platform_option=options) as llm:
        assert compilations() == 4
        before = buffers()
        results = llm.generate(PROMPTS, GREEDY)
        assert compilations() == 4
        assert buffers() == before
    assert len(set(before)) == 4
    assert xla.debug.metrics.executed_fallback_ops() == []
    for result in results:
        assert_matches(load_reference(model), result, tolerance=0.01)
    assert len(graphs) == 4
    assert [wide_values(graph) for graph in graphs] == [[]] * 4


@pytest.mark.parametrize("family", ["llama", "olmo3", "granitemoehybrid", "gemma4"])
def test_one_compilation_serves_every_rank(device, warm_up_rank, tmp_path, family):
    """torch-xla compiles a graph only if it has seen none that is equal."""
    uneven = {"vocab_size": 259, "intermediate_size": 95}
    model, counts = save_family(tmp_path / "model", family, **uneven), []
    for rank in range(4):
        warm_up_rank(model, rank, 4, XlaDevice)
        counts.append(device.xla.debug.metrics.counter_value("UncachedCompile"))
    assert counts == [2] * 4


def test_a_short_request_takes_turns_with_a_long_one_in_graphs_of_its_own(device, two_requests):
    two_requests()
    assert device.xla.debug.metrics.counter_value("UncachedCompile") == 4


def wide_values(graph):
    """The 64-bit values of an HLO text, but for torch-xla's own test of an int32 index's sign."""
    lines = [line.strip() for line in graph.splitlines() if re.search(r"= [suf]64\[", line)]
    sign_test = r"= s64\S+ (convert\(s32\S+ %p\d|constant\(0\)|broadcast\(s64\[\] %constant)"
    return [line for line in lines if not re.search(sign_test, line)]


def test_heads_are_split_rightly_where_torch_xla_splits_wrongly(device):
    x = torch.arange(48.0).view(3, 16)
    expected = [part.tolist() for part in x.view(3, 8, 2).split([4, 2, 2], dim=1)]
    x = x.to(device.torch_device)
    assert [part.cpu().tolist() for part in device.ops().split_heads(x, [4, 2, 2], 2)] == expected
    # It shows that this process traces as torch-neuronx does.
    assert x.view(3, 8, 2).split([4, 2, 2], dim=1)[0].cpu().tolist() != expected[0]


def test_a_graph_that_changes_after_warm_up_is_an_error(device, tmp_path):
    ones = torch.ones(3).to(device.torch_device)
    step = device.compiler().compile(lambda x: x + x, (ones,), None, tmp_path)
    assert step(ones).tolist() == [2, 2, 2]
    with pytest.raises(EngineError, match="compiled after warm-up"):
        step(torch.ones(5).to(device.torch_device))


def test_an_operator_that_falls_back_to_the_host_is_an_error(device, tmp_path):
    ones = torch.ones(3).to(device.torch_device)
    with pytest.raises(EngineError, match="aten::nonzero on the host"):
        device.compiler().compile(lambda x: x[x > 0] * 2, (ones,), None, tmp_path)


def test_collectives_are_part_of_the_graph(device):
    ops, x = device.ops(), torch.ones(2, 3).to(device.torch_device)
    graph = device.xla._XLAC._get_xla_tensors_hlo([ops.all_gather(x, 2)])
    assert "all-gather" in graph
    assert ops.all_reduce(x).cpu().tolist() == [[1, 1, 1]] * 2


def test_a_real_model_in_a_process_of_its_own(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path))
    limits = {"max_model_len": 64, "max_num_seqs": 1}
    with LLM(SMOL, platform="neuron", simulate=True, **limits) as llm:
        (result,) = llm.generate(["The capital of France is"], GREEDY)
    assert "compiled by lazy XLA, for CPU" in capfd.readouterr().err
    assert_matches(load_reference(SMOL), result, tolerance=0.01)
