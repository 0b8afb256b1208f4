"""--hf-overrides, --override-generation-config and --default-chat-template-kwargs."""

import json
import sys
from pathlib import Path

import pytest
from transformers import AutoConfig, LlamaForCausalLM

from engine import LLM, ConfigError, EngineError
from engine._settings import Settings
from engine.models.checkpoints.repository import Repository
from engine.models.config import parse_config
from engine.models.generation import generation_defaults
from engine.models.source import model_source
from engine.runtime.startup.model_reader import ModelReader

from support.families import PROMPT, SCORED
from support.gguf_files import save_llama
from support.models import assert_matches, load_reference, save_tiny_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
THETA = {"rope_theta": 5e5}
SMALL = {"platform": "cpu", "dtype": "float32", "kv_cache_memory_bytes": 2**23}


def parsed(settings, overrides):
    return parse_config({"model_type": "llama"} | settings, Repository("m"), False, overrides)


@pytest.mark.parametrize(
    "stored", [{"rope_parameters": LLAMA3 | THETA}, {"rope_scaling": LLAMA3, **THETA}]
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_parameters": YARN}, YARN | THETA),
        ({"rope_scaling": YARN}, YARN | THETA),
        (
            {"rope_scaling": {"type": "linear", "factor": 2.0}},
            {"rope_type": "linear", "factor": 2.0} | THETA,
        ),
        ({"rope_scaling": None}, {"rope_type": "default"} | THETA),
        ({"rope_theta": 1e6}, LLAMA3 | {"rope_theta": 1e6}),
        ({"rope_parameters": {"factor": 8.0}}, LLAMA3 | THETA | {"factor": 8.0}),
    ],
)
def test_any_spelling_of_the_rope_overrides_any_other(stored, overrides, expected):
    found = parsed(stored, overrides).rope_parameters
    assert {key: value for key, value in found.items() if key != "type"} == expected


@pytest.mark.parametrize("is_nested", [True, False])
def test_the_text_model_of_a_multimodal_one_is_overridden(is_nested):
    rope = {"rope_type": "default", "partial_rotary_factor": 0.25, **THETA}
    stored = {"model_type": "qwen3_5", "text_config": {"hidden_size": 64, "rope_parameters": rope}}
    changes = {"rope_scaling": YARN, "max_position_embeddings": 2048}
    text = parsed(stored, {"text_config": changes} if is_nested else changes).text_config
    assert (text.hidden_size, text.max_position_embeddings) == (64, 2048)
    assert text.rope_parameters == rope | YARN


def test_the_rope_of_one_layer_type_is_overridden():
    stored = {"model_type": "gemma3_text", "rope_local_base_freq": 100.0, **THETA}
    assert parsed(stored, {"rope_parameters": {"full_attention": YARN}}).rope_parameters == {
        "full_attention": YARN | THETA,
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    }


@pytest.mark.parametrize(
    ("stored", "overrides", "message"),
    [
        ({}, {"max_position_embedding": 9}, "Did you mean max_position_embeddings"),
        ({}, {"text_config": {"hidden_size": 64}}, "text_config is"),
        ({"model_type": "qwen3_5", "text_config": {}}, {"frob": 1}, "frob is not implemented"),
        ({}, {"hidden_size": "wide"}, "not valid with --hf-overrides"),
        ({}, {"rope_scaling": "yarn"}, "must be a JSON object"),
        ({}, {"rope_scaling": {"rope_type": "yarn"}}, "with --hf-overrides.*factor"),
        ({}, {"rope_scaling": YARN | {"factor": "4"}}, "factor is the text '4'"),
        ({}, {"rope_parameters": {"factor": 4}}, "factor has no effect.*rope_type"),
        ({}, {"rope_scaling": YARN | {"beta_fsat": 4}}, "Did you mean beta_fast"),
        ({}, {"rope_scaling": YARN | {"factor": 0}}, "factor is 0"),
        ({}, {"rope_theta": -1}, "rope_theta is -1"),
        ({}, {"max_position_embeddings": -1}, "max_position_embeddings is -1"),
        ({}, {"to_dict": 1}, "to_dict is not implemented"),
        ({}, {"quantization_config": None}, "cannot set quantization_config"),
        ({"model_type": "gpt2"}, {"rope_scaling": YARN}, "has no rope"),
        ({"model_type": "gemma3_text"}, {"rope_scaling": YARN}, "a rope for each of"),
    ],
)
def test_an_override_that_would_not_hold_is_refused(stored, overrides, message):
    with pytest.raises(EngineError, match=message):
        parsed(stored, overrides)


def test_the_caches_tell_overrides_apart(tiny_model):
    def start(overrides):
        misses, settings = [], Settings(model=tiny_model, hf_overrides=overrides)
        definition, _ = ModelReader(settings, {}, lambda: misses.append(1)).definition()
        return definition.max_positions, model_source(definition, None, 64).fingerprint, misses

    plain, stretched, again = start(None), *(start({"rope_scaling": YARN}) for _ in range(2))
    assert (plain[0], stretched[0]) == (512, 2048) and plain[1] != stretched[1]
    assert again == (*stretched[:2], []) and start(None)[:2] == plain[:2]


@pytest.mark.parametrize(
    ("family", "backend"),
    [("llama", "uni"), ("olmo2", "uni"), pytest.param("olmo2", "mp", marks=pytest.mark.slow)],
)
def test_yarn_matches_transformers(tmp_path, family, backend):
    model = save_tiny_model(tmp_path, family, rope_parameters={"rope_type": "default", **THETA})
    overrides = {"rope_scaling": YARN, "max_position_embeddings": 2048}
    with LLM(model, hf_overrides=overrides, distributed_executor_backend=backend, **SMALL) as llm:
        (result,) = llm.generate(PROMPT, SCORED)
    config = AutoConfig.from_pretrained(model, max_position_embeddings=2048)
    config.rope_parameters = YARN | THETA
    assert_matches(load_reference(model, config=config), result, tolerance=1e-3)
    with pytest.raises(AssertionError):
        assert_matches(load_reference(model), result, tolerance=1e-3)


def test_a_gguf_file_is_overridden(tmp_path):
    plain = save_llama(path := tmp_path / "tiny.gguf")
    with LLM(path, hf_overrides={"rope_scaling": YARN}, max_model_len=600, **SMALL) as llm:
        (result,) = llm.generate(PROMPT, SCORED)
    plain.config.rope_parameters |= YARN
    reference = LlamaForCausalLM(plain.config)
    reference.load_state_dict(plain.state_dict())
    assert_matches(reference, result, tolerance=1e-3)
    with pytest.raises(AssertionError):
        assert_matches(plain, result, tolerance=1e-3)


def test_a_configuration_with_its_own_code_is_overridden(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    monkeypatch.setattr("sys.path", [*sys.path])
    settings = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.MineConfig"}, **THETA}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    (tmp_path / "mine.py").write_text(
        "from transformers import LlamaConfig\nclass MineConfig(LlamaConfig): model_type = 'mine'"
    )
    overrides = {"rope_scaling": YARN, "its_own": 3}
    config = parse_config(settings, Repository(str(tmp_path)), True, overrides)
    assert (type(config).__name__, config.its_own) == ("MineConfig", 3)
    assert (config.rope_parameters, config.name_or_path) == (YARN | THETA, str(tmp_path))


@pytest.mark.parametrize(("top", "tied"), [({}, True), ({"tie_word_embeddings": False}, False)])
def test_a_head_that_only_the_text_config_ties(tmp_path, top, tied):
    settings = {"model_type": "qwen3_vl", "text_config": {"tie_word_embeddings": True}, **top}
    assert parse_config(settings, Repository(str(tmp_path)), False).tie_word_embeddings is tied


def test_generation_settings_that_are_not_applied_are_named(tmp_path, caplog):
    settings = {"suppress_tokens": [5], "num_beams": 1, "typical_p": 1.0, "bad_words_ids": None}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    generation_defaults(Repository(str(tmp_path)), None, "vllm")
    assert not caplog.text
    generation_defaults(Repository(str(tmp_path)), None, "auto")
    assert "transformers': suppress_tokens. " in caplog.text


def test_the_operators_defaults_lie_between_the_models_and_a_requests(tmp_path):
    model = save_tiny_model(tmp_path)
    advice = {"temperature": 0.7, "top_k": 5, "top_p": 0.5}
    Path(model, "generation_config.json").write_text(json.dumps(advice))
    with LLM(
        model,
        override_generation_config={"temperature": 0.2, "top_p": None, "max_new_tokens": 3},
        chat_template="{{ mood }} {{ tone }}",
        default_chat_template_kwargs={"mood": "calm", "tone": "dry"},
        **SMALL,
    ) as llm:
        params = llm._engine.intake.params
        assert (params().temperature, params().top_k, params().top_p) == (0.2, 5, 1.0)
        assert params(temperature=1.0).temperature == 1.0
        assert [params(max_tokens=n).max_tokens for n in (None, 2, 99)] == [3, 2, 3]
        (answer,) = llm.chat(
            [{"role": "user", "content": ""}], chat_template_kwargs={"tone": "warm"}
        )
    assert answer.prompt == "calm warm"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"override_generation_config": {"max_tokens": 9}}, "has max_tokens.*max_new_tokens"),
        ({"override_generation_config": {"top_p": 2}}, "In --override-generation-config: top_p"),
        ({"default_chat_template_kwargs": {"tokenize": True}}, "may not set tokenize"),
        ({"hf_overrides": lambda config: config}, "--hf-overrides must be a JSON object"),
        ({"hf_overrides": "[1]"}, "--hf-overrides must be a JSON object"),
    ],
)
def test_a_wrong_override_fails_the_start(tiny_model, keywords, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny_model, **SMALL, **keywords)
