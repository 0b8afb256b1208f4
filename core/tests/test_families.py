"""Every family gives transformers' results, on every platform that declares what it needs."""

import re
from functools import cache
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from engine import LLM, EngineError, ModelError, SamplingParams
from engine._settings import Settings
from engine.contract import Feature, SupportsSimulation
from engine.models import registry
from engine.models.checkpoints.repository import Repository
from engine.models.config import read_config
from engine.platforms.discovery import installed_plugins
from engine.platforms.host import this_host
from engine.platforms.selection import select_platform
from engine.runtime.planning import plan_worker

from support.families import FAMILIES, PROMPT, SCORED, rope, save_family
from support.models import assert_matches, byte_tokenizer, load_reference, save_tiny_model
from support.plugins import NATIVE
from support.ranks import reused_processes

SIMULATED = {
    name: isinstance(plugin.load(), SupportsSimulation)
    for name, plugin in sorted(installed_plugins().items())
}
FALLBACK = "granite"
SMALL = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 32}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        return (save_tiny_model if family == FALLBACK else save_family)(folder, family)

    return save


@pytest.fixture(scope="module", autouse=True)
def _processes():
    with reused_processes():
        yield


@cache
def selected(platform):
    return select_platform(this_host(), platform, SIMULATED[platform])


def plan(model, platform, **settings):
    repository = Repository(model)
    definition = registry.define(read_config(repository), repository)
    settings = Settings(model=model, simulate=SIMULATED[platform], **SMALL | settings)
    return plan_worker(settings, selected(platform), definition)


def generated(model, platform="cpu", prompt=PROMPT, **settings):
    with LLM(model, platform=platform, simulate=SIMULATED[platform], **SMALL | settings) as llm:
        return llm.generate(prompt, SCORED)[0]


def platforms(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name != "cpu")) for name in names]


@pytest.mark.parametrize("family", [*FAMILIES, FALLBACK])
@pytest.mark.parametrize("platform", platforms(SIMULATED))
def test_a_family_matches_or_is_refused(saved, platform, family):
    features = plan(saved("llama"), platform).capabilities.features
    needs = {"qwen3_moe": Feature.EXPERTS, "mixtral": Feature.EXPERTS}
    need = (needs | {FALLBACK: Feature.TORCH_MODULES}).get(family)
    if need is None or need in features:
        assert_matches(load_reference(saved(family)), generated(saved(family), platform))
    else:
        with pytest.raises(EngineError, match=f"{platform} cannot run .* needs {need}"):
            generated(saved(family), platform)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_match(saved, family):
    result = generated(saved(family), tensor_parallel_size=2)
    assert_matches(load_reference(saved(family)), result, tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("platform", [name for name in SIMULATED if SIMULATED[name]])
def test_two_simulated_ranks_match_one(saved, platform):
    one, two = (generated(saved("mixtral"), platform, tensor_parallel_size=n) for n in (1, 2))
    assert two.outputs[0].token_ids == one.outputs[0].token_ids
    assert_matches(load_reference(saved("mixtral")), two, tolerance=1e-3)


@pytest.mark.slow
def test_ranks_share_a_kv_head_and_uneven_sizes(tmp_path):
    odd = {"num_key_value_heads": 1, "vocab_size": 261, "intermediate_size": 95}
    model = save_tiny_model(tmp_path, attention_bias=True, mlp_bias=True, **odd)
    assert_matches(load_reference(model), generated(model, tensor_parallel_size=2), tolerance=1e-3)


@pytest.mark.slow
def test_experts_that_were_saved_stacked(saved, tmp_path):
    reference = load_reference(saved("mixtral"))
    reference.save_pretrained(tmp_path, save_original_format=False)
    byte_tokenizer().save_pretrained(tmp_path)
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    assert_matches(reference, generated(tmp_path, tensor_parallel_size=2))


YARN = {"factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "llama",
            rope("yarn", mscale=1.5, mscale_all_dim=0.5, beta_fast=2, truncate=False, **YARN),
        ),
        ("llama", rope("yarn", attention_factor=1.3, **YARN)),
        ("llama", rope("dynamic", factor=4.0)),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 32}),
        ("opt", {"enable_bias": False, "layer_norm_elementwise_affine": False}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False}),
    ],
)
def test_settings_that_change_results(tmp_path, family, changes):
    model = save_family(tmp_path, family, **changes)
    assert_matches(load_reference(model), generated(model))


def test_longrope_takes_its_short_factors_within_the_original_length(saved):
    result = generated(saved("phi3"), prompt="Short one.", max_model_len=16)
    assert_matches(load_reference(saved("phi3")), result)


def test_yarn_lengthens_a_model(tmp_path):
    model = save_family(tmp_path, "qwen2", max_position_embeddings=16)
    assert plan(model, "cpu", max_model_len=None).max_model_len == 128


def test_the_text_of_a_gemma_3_that_also_sees(saved, tmp_path):
    text = AutoConfig.from_pretrained(saved("gemma3_text")).to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision | {"num_attention_heads": 1}
    )
    reference = AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter.add_(torch.randn(parameter.shape, generator=torch.manual_seed(1)) * 0.1)
    reference.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    assert_matches(reference, generated(tmp_path))


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "attn_logit_softcapping", 30.0),
        ("gpt2", "add_cross_attention", True),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(tmp_path, family, name, value):
    AutoConfig.for_model(family, **{name: value}).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=f"{name} = {value}"):
        LLM(tmp_path, platform="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", NATIVE, "openvino"])
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"])
def test_a_real_model_matches(name, platform):
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=3, prompt_logprobs=1)
    with LLM(name, platform=platform, **SMALL) as llm:
        (result,) = llm.generate("The lighthouse keeper climbed the stairs each evening", params)
    assert_matches(load_reference(name), result)


def test_the_table_in_the_docs_is_what_the_plugins_declare(saved):
    def offered(family, platform, **settings):
        try:
            plan(saved(family), platform, **settings)
        except EngineError as error:
            assert platform in str(error)
            return "no"
        return "yes"

    text = (Path(__file__).parents[2] / "docs/models.md").read_text()
    table = re.search(r"^\| Model \| `model_type` .*?\n\n", text, re.M | re.S)[0]
    head, _, *rows = (re.split(r"\s*\|\s*", line)[2:-1] for line in table.strip().splitlines())
    assert set(head[1:]) == {*SIMULATED, "native"}
    assert set(re.findall(r"`(\w+)`", table)) - {"model_type"} == registry.FAMILIES.keys()
    cases = {f"`{family}`": (family, 1) for family in FAMILIES}
    cases |= {"any other": (FALLBACK, 1), "all but those": ("llama", 2)}
    assert len(rows) == len(cases)
    for kind, *cells in rows:
        family, ranks = cases[kind.split(",")[0]]
        stated = dict(zip(head[1:], cells, strict=True))
        for name in SIMULATED:
            assert stated[name] == offered(family, name, tensor_parallel_size=ranks)
