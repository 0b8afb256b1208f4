from dataclasses import replace

import pytest

from engine import LLM
from engine.contract import Config, Device, Host, LayerSpec, ModelSpec, Probe, Status, WorkerConfig
from engine_neuron._platform import NeuronPlatform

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
def simulated_here(monkeypatch, tmp_path):
    """Makes an `LLM` whose worker is in this process, where a test can watch it."""
    declared = NeuronPlatform.capabilities
    monkeypatch.setattr(
        NeuronPlatform, "capabilities", lambda *given: replace(declared(*given), environments=())
    )
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path / "cache"))
    return lambda model, **settings: LLM(model, platform="neuron", simulate=True, **settings)
