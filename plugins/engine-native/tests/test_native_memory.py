"""The size of the KV cache."""

from types import SimpleNamespace

import psutil
import pytest

from engine import LLM, ConfigError, SamplingParams

from support.models import save_tiny_model


def test_a_size_that_is_just_enough_on_cpu_is_enough(tmp_path):
    model = save_tiny_model(tmp_path, head_dim=32)
    token_bytes = 2 * 2 * 2 * 32 * 4
    settings = {"dtype": "float32", "max_model_len": 80}
    params = SamplingParams(max_tokens=None, ignore_eos=True)
    for platform in ("cpu", "native"):
        size = (80 + 16) * token_bytes
        with LLM(model, platform=platform, kv_cache_memory_bytes=size, **settings) as llm:
            (result,) = llm.generate({"prompt_token_ids": [5]}, params)
        assert len(result.outputs[0].token_ids) == 79
        with pytest.raises(ConfigError, match="too few for one request of 80"):
            LLM(model, platform=platform, kv_cache_memory_bytes=79 * token_bytes, **settings)


def test_the_mapped_weights_do_not_count_as_free(llama, tmp_path, monkeypatch):
    LLM(llama, platform="native", max_model_len=32).close()
    (entry,) = tmp_path.glob("cache/native/*/*")
    free = SimpleNamespace(available=entry.stat().st_size)
    monkeypatch.setattr("psutil.virtual_memory", lambda: free)
    with pytest.raises(ConfigError, match="too few for one request"):
        LLM(llama, platform="native", max_model_len=32)


def test_weights_that_stay_in_memory_are_not_counted_twice(llama, tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("Not a folder.")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=40_000))
    LLM(llama, platform="native", max_model_len=32).close()


def test_a_first_start_leaves_its_weights_resident(tmp_path):
    from engine_native import _compile_cache

    def write(file):
        file.write(bytes(8 << 20))
        return {}

    _plan, _weights = _compile_cache.load_or_create(tmp_path / "entry", write)
    maps = [item for item in psutil.Process().memory_maps() if str(tmp_path) in item.path]
    assert sum(item.rss for item in maps) >= 8 << 20
