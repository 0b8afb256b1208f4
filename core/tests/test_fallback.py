"""Decoders that run on transformers' own code, and those that must not."""

import json
import logging
import textwrap

import pytest
from transformers import AutoConfig

from engine import LLM, EngineError, ModelError
from engine.models.checkpoints.repository import Repository
from engine.models.config import read_config
from engine.models.fallback.model import through_transformers

from support.families import PROMPT, SCORED, definition_of, save_family, save_published
from support.models import assert_matches, load_reference, save_tiny_model

CHUNKED = {"platform": "cpu", "max_model_len": 64, "max_num_batched_tokens": 24}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {"sliding_window": 12, "attn_logit_softcapping": 2.0, "head_dim": 16}),
        ("gpt_neox", {}),
        ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    ],
)
def test_a_batch_matches_transformers(tmp_path, caplog, family, changes):
    model = save_tiny_model(tmp_path, family, **changes)
    with caplog.at_level(logging.INFO, "engine"), LLM(model, **CHUNKED) as llm:
        results = llm.generate([PROMPT, "Another one"], SCORED)
    assert caplog.text.count("runs on transformers' code") == 1
    for result in results:
        assert_matches(load_reference(model, attn_implementation="eager"), result)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("gpt_oss", {}, "attention sinks"),
        ("falcon", {"alibi": True}, "alibi"),
        ("bloom", {}, "does not use the attention interface"),
        ("mamba", {}, "linear_attention|recurrent"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layer_types include conv"),
        ("llama4_text", {}, "chunked_attention"),
        ("deepseek_v3", {"vocab_size": 99}, "keys and values differ"),
        ("t5", {}, "an encoder-decoder model"),
    ],
)
def test_what_paged_attention_cannot_do_is_refused(tmp_path, family, changes, reason):
    AutoConfig.for_model(family, num_hidden_layers=2, **changes).save_pretrained(tmp_path)
    repository = Repository(str(tmp_path))
    with pytest.raises(ModelError, match=reason):
        through_transformers(read_config(repository), repository, trust_remote_code=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "olmo2", "num_hidden_layers": 1},
        {"model_type": "llava", "text_config": {"model_type": "llama", "num_hidden_layers": 1}},
    ],
)
def test_a_platform_learns_the_stored_precision(tmp_path, settings):
    (tmp_path / "config.json").write_text(json.dumps(settings | {"torch_dtype": "float16"}))
    assert definition_of(tmp_path).spec.stored_dtype == "float16"


def test_a_setting_that_a_newer_family_refuses_still_runs(tmp_path, caplog):
    model = save_family(tmp_path, "granite", hidden_act="mish")
    with LLM(model, **CHUNKED) as llm:
        assert_matches(load_reference(model), llm.generate(PROMPT, SCORED)[0])
    assert "cannot be used: The activation 'mish' is not implemented." in caplog.text


_SEES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.mark.parametrize(
    ("wrapper", "text", "vision"),
    [
        ("llava_next", {"model_type": "llama"}, _SEES | {"model_type": "clip_vision_model"}),
        ("mistral3", {"model_type": "olmoe", "num_experts": 8}, _SEES | {"model_type": "pixtral"}),
        (
            "qwen2_5_vl",
            {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
            {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1},
        ),
    ],
)
def test_the_text_of_another_multimodal_model(tmp_path, wrapper, text, vision):
    sizes = {"vocab_size": 260, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    settings = {"model_type": wrapper, "text_config": text | sizes | heads, "vision_config": vision}
    model = save_published(tmp_path, settings)
    with LLM(model, **CHUNKED) as llm:
        results = llm.generate([PROMPT, "Another one"], SCORED)
    for result in results:
        assert_matches(load_reference(model), result)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("olmo2", {}), ("gpt_neox", {}), ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2})],
)
def test_a_stored_head_wins_over_a_config_that_ties_it(tmp_path, family, changes):
    reference = load_reference(save_tiny_model(tmp_path, family, **changes))
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": True}))
    with LLM(tmp_path, **CHUNKED) as llm:
        assert_matches(reference, llm.generate(PROMPT, SCORED)[0])


def test_several_ranks_are_refused(tmp_path):
    AutoConfig.for_model("olmo2", num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(EngineError, match="transformers' code, where --tensor-parallel-size"):
        LLM(tmp_path, platform="cpu", tensor_parallel_size=2)


def with_own_code(folder, monkeypatch, body="pass"):
    """An OLMo 2 under a name that transformers does not know. Importing its code leaves a mark."""
    reference = load_reference(save_tiny_model(folder, "olmo2"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "code"))
    monkeypatch.syspath_prepend(folder / "code")
    (folder / "own.py").write_text(
        "from transformers import Olmo2Config, Olmo2ForCausalLM\n"
        f"open({str(folder / 'ran')!r}, 'w').close()\n"
        "class OwnConfig(Olmo2Config):\n"
        f"    model_type = {folder.name!r}\n"
        "class OwnForCausalLM(Olmo2ForCausalLM):\n"
        "    config_class = OwnConfig\n" + textwrap.indent(textwrap.dedent(body), "    ")
    )
    own = {
        "model_type": folder.name,
        "architectures": ["OwnForCausalLM"],
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"},
    }
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    return reference


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    reference = with_own_code(tmp_path, monkeypatch)
    with pytest.raises(ModelError, match="--trust-remote-code"):
        LLM(tmp_path, **CHUNKED)
    assert not (tmp_path / "ran").exists()
    with LLM(tmp_path, trust_remote_code=True, **CHUNKED) as llm:
        assert_matches(reference, llm.generate(PROMPT, SCORED)[0])
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("part", "change", "reason"),
    [
        ("model.embed_tokens", "x.cumsum(1)", "mixes tokens outside attention"),
        ("lm_head", "x.cumsum(1).masked_fill(x < -1, -1e999)", "mixes tokens outside attention"),
        ("lm_head", "x * float('nan')", "not numbers.*--dtype"),
        ("lm_head", "x + 1e999", "not numbers.*--dtype"),
    ],
)
def test_a_model_that_may_mix_requests_is_refused(tmp_path, monkeypatch, part, change, reason):
    body = f"""
    def __init__(self, config):
        super().__init__(config)
        self.{part}.register_forward_hook(lambda _, __, x: {change})
    """
    with_own_code(tmp_path, monkeypatch, body)
    with pytest.raises(ModelError, match=reason):
        LLM(tmp_path, trust_remote_code=True, **CHUNKED)
