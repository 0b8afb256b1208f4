"""Simulation through torch.compile. `on_torch_xla.py` tests the other compiler."""

import os
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

from engine import LLM, SamplingParams, sdk
from engine.contract import EngineError
from engine_neuron import _dynamo

from support.models import SMOL, assert_matches, load_reference, save_tiny_model
from support.servers import running_server

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=2, prompt_logprobs=1)
PROMPTS = ["a", "Three of these", "A prompt that takes more than one chunk, and two blocks."]
TWO_BUCKETS = {
    "max_model_len": 128,
    "platform_option": {"token_buckets": "24", "batch_buckets": "4"},
}


def test_each_bucket_is_traced_once_and_matches_transformers(simulated_here, tmp_path, monkeypatch):
    graphs, check = [], _dynamo.checking_backend
    monkeypatch.setattr(
        _dynamo, "checking_backend", lambda g, inputs: graphs.append(g) or check(g, inputs)
    )
    model = save_tiny_model(tmp_path / "model")
    with simulated_here(model, **TWO_BUCKETS) as llm:
        assert len(graphs) == 2
        results = llm.generate(PROMPTS, GREEDY)
    assert len(graphs) == 2
    for result in results:
        assert_matches(load_reference(model), result)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x.argmax(), "is torch.int64"),
        (lambda x: x.topk(2).values, "is torch.int64"),
        (lambda x: x.double().float(), "is torch.float64"),
        (lambda x: x[x > 0], "depends on data|Dynamic shape"),
        (lambda x: x + x.int().max().item(), "value on the host|Tensor.item"),
    ],
)
def test_a_graph_that_the_chip_cannot_run_is_refused(platform, configure, tmp_path, fn, message):
    compiler = platform.create_compiler(configure())
    with pytest.raises((EngineError, torch._dynamo.exc.Unsupported), match=message):
        compiler.compile(fn, (torch.ones(4),), None, tmp_path)


@pytest.mark.parametrize("kind", ["gelu", "gelu_tanh"])
def test_gelu_is_traced_without_the_function_that_the_sdk_replaces(configure, kind):
    device, x, called = _dynamo.SimulatedDevice(configure()), torch.linspace(-3, 3, 9), []

    def backend(graph, inputs):
        called.extend(node.target for node in graph.graph.nodes if node.op == "call_function")
        return graph.forward

    found = torch.compile(device.ops().activation, backend=backend, fullgraph=True)(x, kind)
    assert torch.equal(found, sdk.TorchOps(device).activation(x, kind))
    assert called == [torch.ops.aten.gelu.default]


def test_many_buckets_compile_and_a_new_shape_does_not(platform, configure, tmp_path):
    def double(x):
        return x * 2

    compiler = platform.create_compiler(configure())
    steps = {n: compiler.compile(double, (torch.ones(n),), None, tmp_path) for n in range(2, 13)}
    assert [step(torch.ones(n)).sum() for n, step in steps.items()] == [2 * n for n in steps]
    with pytest.raises(RuntimeError, match="recompile"):
        steps[2](torch.ones(99))


@pytest.fixture
def lite_sdk(monkeypatch):
    """Stands in for libtorch-neuronx-lite, and notes what it is given."""
    seen = SimpleNamespace(operators=set(), environ=None)

    def backend(graph, inputs, options):
        seen.options = options
        seen.operators |= {str(node.target) for node in graph.graph.nodes}
        return graph.forward

    def initialize():
        seen.environ = dict(os.environ)

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setitem(sys.modules, "libtorch_neuronx_lite", ModuleType("libtorch_neuronx_lite"))
    monkeypatch.setitem(torch._dynamo.backends.registry._BACKENDS, "neuron_libtorch", None)
    monkeypatch.setitem(torch._dynamo.backends.registry._COMPILER_FNS, "neuron_libtorch", backend)
    runtime = SimpleNamespace(Runtime=lambda: SimpleNamespace(initialize=initialize))
    monkeypatch.setitem(vars(torch.classes), "neuron", runtime)
    yield seen
    torch.distributed.destroy_process_group()


def test_the_lite_backend_gets_its_flags_and_collectives_in_the_form_that_it_lowers(
    configure, lite_sdk, tmp_path
):
    os.environ["NEURON_CC_FLAGS"] = "-O2"
    config = configure("trn2", {"libtorch-neuronx-lite": "2.11.0"})
    device = _dynamo.LiteDevice(config)
    device.select()
    assert lite_sdk.environ["NEURON_LIBTORCH_CACHE_ROOT"] == str(config.cache_dir / "graphs")
    ops, x = device.ops(), torch.ones(2, 3)
    step = device.compiler().compile(
        lambda x: ops.all_gather(ops.all_reduce(x * 2), 2), (x,), None, tmp_path
    )
    assert step(x).tolist() == [[2, 2]] * 2
    wanted = {"_c10d_functional.all_reduce", "_c10d_functional.all_gather_into_tensor"}
    assert wanted <= lite_sdk.operators
    assert lite_sdk.options == {"compiler_args": ["--auto-cast=none", "-O2"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3_text", {"head_dim": 24, "sliding_window": 9, "sliding_window_pattern": 2}),
        ("mixtral", {"num_local_experts": 4}),
        ("opt", {"ffn_dim": 96, "word_embed_proj_dim": 64, "dropout": 0.0}),
    ],
)
def test_other_families_keep_to_the_rules(simulated_here, tmp_path, family, changes):
    model = save_tiny_model(tmp_path / "model", family, **changes)
    with simulated_here(model, **TWO_BUCKETS) as llm:
        for result in llm.generate(PROMPTS, GREEDY):
            assert_matches(load_reference(model), result)


@pytest.mark.slow
def test_a_short_request_takes_turns_with_a_long_one_in_graphs_of_its_own(two_requests):
    two_requests()


@pytest.mark.slow
def test_two_ranks_match_transformers(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path / "cache"))
    model = save_tiny_model(tmp_path / "model")
    with LLM(model, platform="neuron", simulate=True, tensor_parallel_size=2, **TWO_BUCKETS) as llm:
        for result in llm.generate(PROMPTS, GREEDY):
            assert_matches(load_reference(model), result)


@pytest.mark.slow
def test_a_real_model_answers_the_openai_client():
    flags = "--platform neuron --simulate --max-model-len 128 --max-num-seqs 1".split()  # noqa: SIM905
    with running_server(SMOL, *flags) as server:
        reply = server.client().chat.completions.create(
            model=SMOL,
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=12,
        )
    assert "Paris" in reply.choices[0].message.content
