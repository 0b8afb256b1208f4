import pytest

from engine.contract import Config, Host, LayerSpec, ModelSpec, WorkerConfig
from engine_ascend._platform import AscendPlatform


@pytest.fixture
def configure(tmp_path):
    """Makes a simulated worker's configuration the way that core does."""

    def configure(*layers, dtype="float16", graphs=False, requires=(), **settings):
        layers = [{"heads": 4, "kv_heads": 2, "head_size": 128} | layer for layer in layers or [{}]]
        model = ModelSpec(
            architecture="Tiny",
            vocab_size=96,
            hidden_size=64,
            layers=tuple(LayerSpec(scale=0.07, **layer) for layer in layers),
            requires=frozenset(requires),
        )
        settings = {
            "dtype": dtype,
            "max_model_len": 512,
            "max_num_seqs": 4,
            "max_num_batched_tokens": 512,
            "simulate": True,
            "options": {"graphs": str(graphs).lower()},
        } | settings
        platform = AscendPlatform()
        probe = platform.probe_simulation(Host(packages={"torch": "2.13.0"}))
        return WorkerConfig(
            **settings,
            model=model,
            probe=probe,
            capabilities=platform.capabilities(probe, model, Config(**settings)),
            max_logit_rows=8,
            cache_dir=tmp_path / "cache",
        )

    return configure
