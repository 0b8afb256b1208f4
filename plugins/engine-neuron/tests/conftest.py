from dataclasses import replace
from itertools import groupby

import pytest

from engine import LLM, SamplingParams, sdk
from engine.contract import (
    CachePlan,
    Config,
    Device,
    Host,
    LayerSpec,
    ModelSpec,
    Probe,
    Status,
    WorkerConfig,
)
from engine.models.sharding import Shard
from engine.models.source import model_source
from engine_neuron._attention import StaticAttention
from engine_neuron._ops import NeuronRecurrence
from engine_neuron._platform import NeuronPlatform

from support.families import definition_of, plan
from support.models import assert_matches, load_reference, save_tiny_model

LAYER = LayerSpec(heads=4, kv_heads=2, head_size=16, scale=0.25)


@pytest.fixture
def platform():
    return NeuronPlatform()


@pytest.fixture
def configure(platform, tmp_path):
    """Makes a worker's configuration the way that core does. With no chip it is simulated."""

    def configure(chip=None, packages=None, layers=(LAYER,), cores=(4, 5), **settings):
        limits = {"max_model_len": 512, "max_num_seqs": 256, "max_num_batched_tokens": 2048}
        settings = limits | {"simulate": chip is None} | settings
        packages = {"torch": "2.9.1"} | (packages or {})
        devices = [
            Device(name="NeuronCore", index=index, architecture=chip, memory_bytes=16 << 30)
            for index in cores
        ]
        probe = (
            Probe(status=Status.READY, devices=tuple(devices), versions=packages)
            if chip
            else platform.probe_simulation(Host(packages=packages))
        )
        model = ModelSpec(architecture="Tiny", vocab_size=96, hidden_size=64, layers=layers)
        return WorkerConfig(
            **settings,
            dtype="float32",
            model=model,
            probe=probe,
            capabilities=platform.capabilities(probe, model, Config(**settings)),
            max_logit_rows=256,
            cache_dir=tmp_path / "cache",
        )

    return configure


@pytest.fixture
def warm_up_rank(monkeypatch, tmp_path):
    """Compiles one rank's buckets in this process. The other ranks are taken to be like it."""
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path / "cache"))

    def warm_up(model, rank, ranks, device_class, compiler=None):
        options = {"token_buckets": "8", "batch_buckets": "2"}
        settings = {"max_model_len": 64, "tensor_parallel_size": ranks, "platform_option": options}
        config = replace(plan(model, "neuron", simulate=True, **settings), rank=rank)
        device = device_class(config)
        device.join_ranks = lambda: None
        ops = device.ops()
        ops.all_reduce = lambda x: x
        ops.all_gather = lambda x, width: x.repeat(1, ranks)[:, :width]
        worker = sdk.TorchWorker(
            device,
            StaticAttention(device),
            compiler or device.compiler(),
            ops=ops,
            recurrence=NeuronRecurrence(device),
        )
        source = model_source(definition_of(model), None, 64, Shard(rank, ranks), config)
        groups = len(worker.load(source).group_block_bytes)
        worker.allocate(CachePlan(num_blocks=3, group_blocks=(3,) * groups, num_slots=3))

    return warm_up


@pytest.fixture
def simulated_here(monkeypatch, tmp_path):
    """Makes an `LLM` whose worker is in this process, where a test can watch it."""
    declared = NeuronPlatform.capabilities
    monkeypatch.setattr(
        NeuronPlatform, "capabilities", lambda *given: replace(declared(*given), environments=())
    )
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path / "cache"))
    return lambda model, **settings: LLM(model, platform="neuron", simulate=True, **settings)


@pytest.fixture
def two_requests(simulated_here, tmp_path, monkeypatch):
    """Checks a short request behind a long one, whose buckets hold one sequence."""
    buckets, forward = [], sdk.TorchWorker.forward

    def watched(worker, batch):
        buckets.append(sdk.smallest_bucket(worker._config.capabilities.buckets, batch))
        forward(worker, batch)

    def check():
        model = save_tiny_model(tmp_path / "model")
        options = {"context_buckets": "64", "token_buckets": "128", "batch_buckets": "1"}
        greedy = SamplingParams(temperature=0, max_tokens=10, ignore_eos=True, logprobs=2)
        with simulated_here(model, max_model_len=256, platform_option=options) as llm:
            results = llm.generate(["long " * 20, "short"], greedy)
        for result in results:
            assert_matches(load_reference(model), result)
        contexts = [bucket.context_len for bucket in buckets]
        assert contexts.count(64) == contexts.count(256) == 10
        assert max(len(list(run)) for _, run in groupby(contexts)) <= 2

    monkeypatch.setattr(sdk.TorchWorker, "forward", watched)
    return check
