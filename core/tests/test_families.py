"""Every family gives transformers' results, on every platform that declares what it needs."""

import json
import os
import pickle
import re
from functools import cache
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from engine import LLM, EngineError, ModelError, SamplingParams
from engine.contract import Feature, SupportsSimulation
from engine.models import registry
from engine.models.checkpoints.repository import Repository
from engine.models.config import read_config
from engine.models.ladder.lowering import rung
from engine.platforms.discovery import installed_plugins

from support import families
from support.families import (
    FAMILIES,
    PROMPT,
    SCORED,
    check_family,
    definition_of,
    rope,
    save_family,
)
from support.models import EOS, assert_matches, byte_tokenizer, load_reference, save_tiny_model
from support.plugins import NATIVE, cpu_variant, install_plugin
from support.published import PUBLISHED
from support.ranks import reused_processes

SIMULATED = {
    name: isinstance(plugin.load(), SupportsSimulation)
    for name, plugin in sorted(installed_plugins().items())
}
FALLBACK = "olmo2"
# The tests of `native` take every family there.
ONE_RANK = {
    "openvino": FAMILIES,
    "ascend": FAMILIES,
    "neuron": ["phi3", "gpt2", "gpt_oss", "deepseek_v3", "gemma4_moe", "qwen3_5", "nemotron_h"],
    "rocm": ["phi3", "gpt_oss", "deepseek_v3", "qwen3_5"],
    "cuda": ["gpt2", "gemma4", "nemotron_h"],
}
TWO_RANKS = {name: ["mixtral"] for name in SIMULATED if SIMULATED[name]}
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


def plan(model, platform, **settings):
    return families.plan(model, platform, SIMULATED.get(platform, False), **SMALL | settings)


def few_buckets(platform):
    buckets = {"token_buckets": "24", "batch_buckets": "4"}
    return {"platform_option": buckets, "max_num_seqs": 4} if platform == "neuron" else {}


def config_only(folder, family, **changes):
    (folder / "config.json").write_text(json.dumps(families.published(family, **changes)))
    return folder


def generated(model, platform="cpu", prompt=PROMPT, **settings):
    with LLM(model, platform=platform, simulate=SIMULATED[platform], **SMALL | settings) as llm:
        return llm.generate(prompt, SCORED)[0]


@pytest.mark.parametrize("family", [*FAMILIES, FALLBACK])
def test_a_family_matches_however_it_is_scheduled(saved, family):
    check_family(saved(family), "cpu", tolerance=1e-3)


def pairs(sample):
    """Simulation is slow, so it takes every family only where EVERY_FAMILY is set."""
    every = os.environ.get("EVERY_FAMILY")
    return [(name, x) for name, some in sample.items() for x in (FAMILIES if every else some)]


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "family"), pairs(ONE_RANK))
def test_a_family_matches_on_the_other_platforms(saved, platform, family):
    check_family(saved(family), platform, simulate=SIMULATED[platform], **few_buckets(platform))


@pytest.mark.slow
@pytest.mark.parametrize("platform", [name for name in SIMULATED if name != "cpu"])
def test_the_fallback_matches_or_is_refused(saved, platform):
    model = saved(FALLBACK)
    if Feature.TORCH_MODULES in plan(saved("llama"), platform).capabilities.features:
        assert_matches(load_reference(model), generated(model, platform))
    else:
        with pytest.raises(EngineError, match=f"{platform} cannot run .* needs torch_modules"):
            generated(model, platform)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_match(saved, family):
    check_family(saved(family), "cpu", tolerance=1e-3, tensor_parallel_size=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("minimax_m2", {"num_key_value_heads": 1}),
        ("qwen3_next", {"linear_num_key_heads": 1}),
        ("nemotron_h", {"n_groups": 2, "moe_latent_size": 32, "mlp_bias": True, "use_bias": True}),
        ("lfm2", {"conv_bias": True}),
    ],
)
def test_two_ranks_with_other_settings(tmp_path, family, changes):
    model = save_family(tmp_path, family, **changes)
    assert_matches(load_reference(model), generated(model, tensor_parallel_size=2), tolerance=1e-3)


def test_ranks_that_do_not_divide_a_recurrent_layer_are_refused(tmp_path):
    model = config_only(tmp_path, "qwen3_next", linear_num_key_heads=1, linear_num_value_heads=2)
    with pytest.raises(EngineError, match=r"size 4 .* recurrent layers\. Use one of: 1, 2\."):
        plan(model, "cpu", tensor_parallel_size=4)


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "family"), pairs(TWO_RANKS))
def test_two_simulated_ranks_match(saved, platform, family):
    result = generated(saved(family), platform, tensor_parallel_size=2, **few_buckets(platform))
    assert_matches(load_reference(saved(family)), result, tolerance=1e-3)


@pytest.mark.slow
def test_ranks_share_a_kv_head_and_uneven_sizes(tmp_path):
    odd = {"num_key_value_heads": 1, "vocab_size": 261, "intermediate_size": 95}
    model = save_tiny_model(tmp_path, attention_bias=True, mlp_bias=True, **odd)
    assert_matches(load_reference(model), generated(model, tensor_parallel_size=2), tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    ["mixtral", "minimax_m2", "granitemoehybrid", "nemotron_h", "qwen3_vl_moe", "qwen3_5_moe"],
)
def test_experts_that_were_saved_stacked(saved, tmp_path, family):
    reference = load_reference(saved(family))
    reference.save_pretrained(tmp_path, save_original_format=False)
    byte_tokenizer().save_pretrained(tmp_path)
    assert b'experts.down_proj"' in (tmp_path / "model.safetensors").read_bytes()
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
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
        ("deepseek_v3", {"attention_bias": True, "n_shared_experts": 2}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 12, "layer_types": None}),
        ("qwen3_next", {"linear_value_head_dim": 32, "mlp_only_layers": [1]}),
        ("nemotron_h", {"moe_latent_size": 32, "time_step_limit": [0.3, 1.0]}),
        ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}),
        ("lfm2", {"layer_types": None, "full_attn_idxs": [2], "block_auto_adjust_ff_dim": False}),
    ],
)
def test_settings_that_change_results(tmp_path, family, changes):
    model = save_family(tmp_path, family, **changes)
    assert_matches(load_reference(model), generated(model))


def test_longrope_takes_its_short_factors_within_the_original_length(saved):
    result = generated(saved("phi3"), prompt="Short one.", max_model_len=16)
    assert_matches(load_reference(saved("phi3")), result)


def test_longrope_goes_by_the_length_of_each_sequence(saved):
    with LLM(saved("phi3"), platform="cpu", **SMALL | {"max_num_seqs": 2}) as llm:
        results = llm.generate(["Short one.", PROMPT], SCORED)
    for result in results:
        assert_matches(load_reference(saved("phi3")), result)


@pytest.mark.parametrize(
    "family", ["gemma4", "gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe"]
)
def test_a_text_model_that_was_saved_by_itself(tmp_path, family):
    model = families.save_published(tmp_path, PUBLISHED[family]["text_config"])
    # As transformers spells it, which for Gemma 4 is with a per_layer_config.
    AutoConfig.from_pretrained(model).save_pretrained(model)
    assert Feature.TORCH_MODULES not in definition_of(model).spec.requires
    assert_matches(load_reference(model), generated(model))


def test_the_end_id_of_a_multimodal_model_is_its_text_models(tmp_path):
    assert read_config(Repository(str(config_only(tmp_path, "qwen3_5")))).eos_token_id == EOS


@pytest.mark.parametrize("family", ["gemma4_moe", "gpt_oss", "nemotron_h", "qwen3_5_moe"])
def test_random_weights_give_finite_logprobs(tmp_path, family):
    settings = {"load_format": "dummy", "skip_tokenizer_init": True}
    result = generated(
        config_only(tmp_path, family), prompt={"prompt_token_ids": [1, 2]}, **settings
    )
    assert -30 < result.outputs[0].cumulative_logprob < 0


@pytest.mark.parametrize(
    ("model_type", "cache_values"),
    [("deepseek_v3", 61 * 576), ("gpt_oss", 36 * 8 * 64), ("qwen3_next", 12 * 2 * 256)],
)
def test_a_model_of_full_size_is_planned_for_eight_ranks(tmp_path, model_type, cache_values):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    definition = definition_of(tmp_path)
    assert pickle.loads(pickle.dumps(definition)) == definition
    assert sum(x.kv_heads * x.head_size for x in definition.spec.layers) == cache_values
    share = plan(tmp_path, "cpu", tensor_parallel_size=8).model
    assert [x.heads * 8 for x in share.layers] == [x.heads for x in definition.spec.layers]


def test_yarn_lengthens_a_model(tmp_path):
    model = save_family(tmp_path, "qwen2", max_position_embeddings=16)
    assert plan(model, "cpu", max_model_len=None).max_model_len == 128


def test_yarn_leaves_the_default_length_of_a_family_that_1_0_ran_on_transformers(tmp_path):
    stretched = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    model = config_only(tmp_path, "glm4", max_position_embeddings=32, rope_scaling=stretched)
    assert [plan(model, "cpu", max_model_len=n).max_model_len for n in (None, 128)] == [32, 128]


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
        ("deepseek_v3", "moe_layer_freq", 2),
        ("nemotron_h", "sliding_window", 8),
        ("qwen3_next", "attn_output_gate", False),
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


def test_the_table_in_the_docs_is_what_the_plugins_declare(tmp_path, plugin_folder):
    body = """
    def capabilities(self, *given):
        features = frozenset(map(Feature, ("experts", "torch_modules", "tensor_parallel")))
        return replace(super().capabilities(*given), features=features)
    """
    install_plugin(plugin_folder, "old", cpu_variant(body))
    columns = {name: name for name in SIMULATED} | {"1.0 plugin": "old"}

    @cache
    def configured(kind):
        (folder := tmp_path / kind).mkdir()
        if kind in PUBLISHED:
            return config_only(folder, kind)
        sizes = {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 4}
        AutoConfig.for_model(kind, num_key_value_heads=2, **sizes).save_pretrained(folder)
        return folder

    def cell(kind, platform, ranks):
        try:
            model = plan(configured(kind), platform, tensor_parallel_size=ranks).model
        except EngineError as error:
            assert platform in str(error)
            return "no"
        return "yes" if ranks > 1 else str(rung(definition_of(configured(kind)), model)[0].value)

    text = (Path(__file__).parents[2] / "docs/models.md").read_text()
    table = re.search(r"^\| Model \| `model_type` .*?\n\n", text, re.M | re.S)[0]
    head, _, *rows = (re.split(r"\s*\|\s*", line)[2:-1] for line in table.strip().splitlines())
    assert set(head[1:]) == {*columns, "native"}
    named = set(re.findall(r"`(\w+)`", table)) - {"model_type"}
    # A multimodal model's text model, which the table does not name, has its type and `_text`.
    defined = {*registry.FAMILIES, *registry.MULTIMODAL}
    assert named <= defined <= named | {f"{kind}_text" for kind in named}
    others = {"any other": (FALLBACK, 1), "all but those": ("llama", 2)}
    stated, declared = {}, {}
    for kinds, *cells in rows:
        kind, ranks = others.get(kinds) or (kinds.split("`")[1], 1)
        stated[kinds] = {name: cells[head.index(name) - 1] for name in columns}
        declared[kinds] = {name: cell(kind, platform, ranks) for name, platform in columns.items()}
    assert stated == declared
