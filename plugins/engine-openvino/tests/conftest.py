import pytest

from engine.contract import Config, Host, LayerSpec, ModelSpec, WorkerConfig
from engine_openvino import OpenVinoPlatform

LAYER = LayerSpec(heads=4, kv_heads=2, head_size=16, scale=0.25)


@pytest.fixture
def platform():
    return OpenVinoPlatform()


@pytest.fixture
def configure(platform, tmp_path):
    """Makes a worker's configuration the way that core does."""

    def configure(dtype="float32", layers=(LAYER, LAYER), device="CPU", **settings):
        model = ModelSpec(architecture="Tiny", vocab_size=96, hidden_size=64, layers=layers)
        settings |= {
            "max_model_len": 512,
            "max_num_seqs": 8,
            "max_num_batched_tokens": 512,
            "options": {"device": device},
        }
        probe = platform.probe(Host(packages={"openvino": "2026.5.1", "torch": "2.13.0"}))
        return WorkerConfig(
            **settings,
            dtype=dtype,
            model=model,
            probe=probe,
            capabilities=platform.capabilities(probe, model, Config(**settings)),
            max_logit_rows=8,
            cache_dir=tmp_path / "cache",
        )

    return configure
