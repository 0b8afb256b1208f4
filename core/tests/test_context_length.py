"""The context that a start takes when none is given, or `auto`."""

import logging

import pytest

from engine import LLM, ConfigError, EngineError, RequestError, SamplingParams
from engine._settings import Settings
from engine.cli import _parser

from support.plugins import cpu_variant, install_plugin

# The tiny model's cache takes 512 bytes a token in float32, and a block of 16 is scratch.
ROOM_FOR_80 = (80 + 16) * 512
TO_THE_END = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
MEASURES_LITTLE = f"""
def create_worker(self, config):
    worker = super().create_worker(config)
    load = worker.load
    worker.load = lambda model: replace(load(model), free_bytes={ROOM_FOR_80})
    return worker
"""


def test_the_spellings():
    for text in ("auto", "-1"):
        assert _parser(["serve"]).parse_args(["serve", "--max-model-len", text]).max_model_len == -1
    assert Settings(model="m", max_model_len="auto") == Settings(model="m", max_model_len=-1)
    for wrong in (0, -2, "long", 1.5, -1.0):
        with pytest.raises(ConfigError, match="or auto or -1"):
            Settings(model="m", max_model_len=wrong)


@pytest.mark.parametrize(("length", "level"), [(None, "WARNING"), ("auto", "INFO")])
def test_what_is_found_only_after_loading(
    tiny_model, tiny_llm, plugin_folder, caplog, length, level
):
    caplog.set_level(logging.INFO, "engine")
    install_plugin(plugin_folder, "small", cpu_variant(MEASURES_LITTLE))
    prompt = {"prompt_token_ids": list(range(70))}
    with LLM(tiny_model, platform="small", max_model_len=length) as llm:
        results = llm.generate([prompt, prompt], TO_THE_END)
        with pytest.raises(RequestError, match="maximum context length is 80"):
            llm.generate({"prompt_token_ids": [1] * 80})
    [whole] = tiny_llm.generate(prompt, SamplingParams(temperature=0, max_tokens=10))
    assert [result.outputs[0].token_ids for result in results] == [whole.outputs[0].token_ids] * 2
    [record] = [record for record in caplog.records if "longest that fits" in record.message]
    assert record.levelname == level and "80 tokens" in record.message


def test_a_length_that_was_given_is_never_shortened(tiny_model, plugin_folder):
    install_plugin(plugin_folder, "small", cpu_variant(MEASURES_LITTLE))
    with pytest.raises(ConfigError, match=r"which takes 270,336\. Lower --max-model-len to 80\.$"):
        LLM(tiny_model, platform="small", max_model_len=512)


def test_static_shapes_are_shortened_before_they_are_compiled(tiny_model, plugin_folder):
    body = """
    def capabilities(self, probe, model, config):
        bucket = Bucket(sequences=1, query_len=1, context_len=config.max_model_len, logit_rows=1)
        usual = super().capabilities(probe, model, config)
        return replace(usual, static_shapes=True, buckets=(bucket,), default_max_model_len=128)

    def create_worker(self, config):
        raise EngineError(f"compiling for {config.capabilities.buckets[0].context_len}")
    """
    install_plugin(plugin_folder, "fixed", cpu_variant(body))
    for settings, length in [
        ({}, 128),
        ({"max_model_len": 500}, 500),
        ({"kv_cache_memory_bytes": 80 * 512}, 80),
    ]:
        with pytest.raises(EngineError, match=f"^compiling for {length}$"):
            LLM(tiny_model, platform="fixed", **settings)


def test_a_plugin_without_figures_keeps_its_context_unless_auto_is_given(tiny_model, plugin_folder):
    body = """
    refine_memory_estimate = None

    def capabilities(self, probe, model, config):
        from engine.contract import Unsupported
        if config.max_model_len % 128:
            raise Unsupported("The context must be a multiple of 128.")
        bucket = Bucket(sequences=1, query_len=1, context_len=config.max_model_len, logit_rows=1)
        usual = super().capabilities(probe, model, config)
        return replace(usual, static_shapes=True, buckets=(bucket,))

    def create_worker(self, config):
        raise EngineError(f"compiling for {config.max_model_len}")
    """
    install_plugin(plugin_folder, "old", cpu_variant(body))
    for given, length in (None, 512), ("auto", 256):
        with pytest.raises(EngineError, match=f"^compiling for {length}$"):
            LLM(tiny_model, platform="old", max_model_len=given, kv_cache_memory_bytes=300 * 512)
