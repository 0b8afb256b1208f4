import pytest

from engine.platforms.discovery import installed_plugins


@pytest.fixture(autouse=True)
def _installed_with_its_own_cache(tmp_path, monkeypatch):
    if "native" not in installed_plugins():
        pytest.skip("engine-native is not installed")
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """No size is a multiple of a vector's, and the weights are stored as bfloat16."""
    import torch

    from support.models import load_reference, save_tiny_model

    folder = tmp_path_factory.mktemp("llama")
    odd = {"hidden_size": 78, "intermediate_size": 101, "head_dim": 26, "vocab_size": 263}
    save_tiny_model(folder, num_attention_heads=3, num_key_value_heads=1, **odd)
    load_reference(folder).to(torch.bfloat16).save_pretrained(folder)
    return str(folder)
