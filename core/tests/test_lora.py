"""LoRA adapters, against transformers with the same adapter merged into its weights."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

from engine import LLM, LoRARequest
from engine._errors import ConfigError, ModelError, RequestError
from engine._settings import Settings
from engine.contract import Feature, Unsupported
from engine.models.checkpoints.repository import Repository
from engine.models.lora.adapter import find_adapter
from engine.models.lora.matching import changes_by_key
from engine.models.source import model_source
from engine.runtime.startup.model_reader import ModelReader

from support.adapters import CONFIG, WEIGHTS, change_adapter, every_linear, save_adapter
from support.families import PROMPT, SCORED, definition_of, save_family
from support.gguf_files import save_llama
from support.hub import OLD
from support.models import VOCAB_SIZE, assert_matches, load_reference, save_tiny_model
from support.plugins import install_frozen_numpy
from support.pooling import mean_embeddings, save_embedder

SETTINGS = {"platform": "cpu", "dtype": "float32", "max_model_len": 64, "max_num_seqs": 4}
LORA = SETTINGS | {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
Q = "model.layers.0.self_attn.q_proj"
# Each cuts or permutes its matrices in a way of its own.
EVERYDAY = ("phi3", "gpt2", "glm4")
SLOW = ("opt", "olmo3", "mistral3", "qwen3_next", "deepseek_v3", "gemma4", "nemotron_h", "lfm2")


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def check_side_by_side(model, folder, reference=None, tolerance=0.01, **settings):
    reference = reference or load_reference(model)
    merged = [
        save_adapter(folder / "a", reference, lambda n: every_linear(n) and "kv_b" not in n),
        save_adapter(
            folder / "b",
            reference,
            lambda n: every_linear(n) and ".1." in n and "kv_b" not in n,
            seed=1,
            rank=7,
        ),
    ]
    adapters = [LoRARequest(name, n, str(folder / name)) for n, name in enumerate("ab", 1)]
    with LLM(model, **LORA | settings) as llm:
        results = llm.generate([PROMPT] * 3, SCORED, lora_request=[*adapters, None])
    for expected, result in zip([*merged, reference], results, strict=True):
        assert_matches(expected, result, tolerance)
    assert len({result.outputs[0].cumulative_logprob for result in results}) == 3


def check_merged(adapter, expected, **settings):
    with LLM(str(adapter), **SETTINGS | settings) as llm:
        assert_matches(expected, llm.generate(PROMPT, SCORED)[0])


@pytest.mark.parametrize("family", [*EVERYDAY, *slow(*SLOW)])
def test_two_adapters_and_the_base_share_a_batch(tmp_path, family):
    check_side_by_side(save_family(tmp_path / "base", family), tmp_path)


@pytest.mark.parametrize(
    "family",
    [
        "gpt2",
        *slow("gemma4", "deepseek_v3", "nemotron_h"),
    ],
)
def test_an_adapter_in_place_of_a_model_is_merged(tmp_path, family):
    model = save_family(tmp_path / "base", family)
    check_merged(tmp_path / "a", save_adapter(tmp_path / "a", load_reference(model), base=model))


@pytest.mark.slow
def test_two_ranks_with_an_uneven_mlp_and_one_kv_head(tmp_path):
    sizes = {"intermediate_size": 45, "num_key_value_heads": 1, "vocab_size": VOCAB_SIZE + 1}
    model = save_tiny_model(tmp_path / "base", **sizes)
    check_side_by_side(model, tmp_path, tensor_parallel_size=2)


@pytest.mark.parametrize("platform", ["cpu", *slow("native")])
def test_over_gguf_whose_rows_are_permuted_and_packed(tmp_path, platform):
    if platform == "native":
        pytest.importorskip("engine_native")
    reference = save_llama(path := tmp_path / "m.gguf", ("Q4_K", "Q8_0"))
    check_side_by_side(path, tmp_path, reference, platform=platform)
    merged = save_adapter(tmp_path / "c", reference, lambda n: "k_proj" in n, base=str(path))
    check_merged(tmp_path / "c", merged, platform=platform)


def test_an_encoder_takes_an_adapter_both_ways(tmp_path):
    model, texts = save_embedder(tmp_path / "base"), ["a b c", "d e f g h"]
    # Only a classifier has the pooler.
    wanted, reference = re.compile("encoder").match, AutoModel.from_pretrained(model)
    merged = save_adapter(tmp_path / "a", reference, wanted, base=model)
    merged.save_pretrained(shutil.copytree(model, tmp_path / "merged"))
    with LLM(model, enable_lora=True, platform="cpu", dtype="float32") as llm:
        both = llm.embed(texts, lora_request=[LoRARequest("a", 1, str(tmp_path / "a")), None])
    expected = [
        mean_embeddings(f, [t])[0] for f, t in zip((tmp_path / "merged", model), texts, strict=True)
    ]
    for result, vector in zip(both, expected, strict=True):
        assert result.outputs.embedding == pytest.approx(vector, abs=1e-4)
    for name in ("modules.json", "1_Pooling/config.json"):
        (tmp_path / "a" / name).parent.mkdir(exist_ok=True)
        Path(model, name).rename(tmp_path / "a" / name)
    with LLM(str(tmp_path / "a"), platform="cpu", dtype="float32") as llm:
        assert llm.embed(texts[0])[0].outputs.embedding == pytest.approx(expected[0], abs=1e-4)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    model = save_tiny_model(tmp_path_factory.mktemp("base"), tie_word_embeddings=True)
    return model, load_reference(model)


@pytest.fixture(scope="module")
def llm(base):
    with LLM(base[0], **LORA) as llm:
        yield llm


@pytest.fixture
def adapter(base, tmp_path):
    """Its folder, and the model that it makes."""
    return tmp_path, save_adapter(tmp_path, base[1], lambda n: n.endswith("q_proj"), base=base[0])


def generate(llm, folder):
    return llm.generate(PROMPT, SCORED, lora_request=LoRARequest("mine", 1, str(folder)))[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "lora_alpha": 4},
        {"r": 16, "rank_pattern": {"q_proj": 4}},
        {"lora_alpha": 1, "alpha_pattern": {"proj": 3, r"^model\.layers\.\d\.self_attn.q_proj": 8}},
        {"use_dora": False, "future_config": None, "trainer": "mine", "init_lora_weights": "eva"},
    ],
)
def test_settings_that_give_the_same_scale(llm, adapter, settings):
    change_adapter(adapter[0], **settings)
    assert_matches(adapter[1], generate(llm, adapter[0]))


def test_an_adapter_in_a_bin_file(llm, adapter):
    folder, merged = adapter
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    assert_matches(merged, generate(llm, folder))


@pytest.mark.parametrize("code", ["EntryNotFound", ""], ids=["the hub", "a mirror"])
def test_an_adapter_on_the_hub(llm, adapter, hub, code, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(adapter[0] / "cache"))
    folder, merged = adapter
    hub.commits = {OLD: {name: (folder / name).read_bytes() for name in (CONFIG, WEIGHTS)}}
    hub.no_file_code = code
    check_merged(name := f"some/adapter{code}", merged)
    assert_matches(merged, generate(llm, name))


def test_an_adapter_that_is_saved_again_is_read_again(llm, base, adapter):
    generate(llm, adapter[0])
    assert_matches(save_adapter(adapter[0], base[1], seed=5), generate(llm, adapter[0]))


def test_a_saved_embedding_is_accepted_only_as_a_copy(llm, base, adapter):
    table = base[1].lm_head.weight.detach().clone()
    change_adapter(adapter[0], {"lm_head.base_layer.weight": table.bfloat16()})
    assert_matches(adapter[1], generate(llm, adapter[0]))
    table[-1] *= 1.1
    change_adapter(adapter[0], {"lm_head.base_layer.weight": table})
    with pytest.raises(RequestError, match=r"replaces .*lm_head.*engine serve"):
        generate(llm, adapter[0])


def pair(module, outputs=64, inputs=64, rank=4, names=("lora_A.weight", "lora_B.weight")):
    shapes = (rank, inputs), (outputs, rank)
    return {f"{module}.{n}": torch.randn(s) / 5 for n, s in zip(names, shapes, strict=True)}


EMBEDDING = pair(
    "model.embed_tokens", 64, VOCAB_SIZE, names=("lora_embedding_A", "lora_embedding_B")
)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({}, {"use_dora": True}, "DoRA"),
        ({}, {"alora_invocation_tokens": [1]}, "aLoRA"),
        ({}, {"lora_bias": True}, "lora_bias"),
        ({}, {"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({}, {"use_something_new": True}, "use_something_new"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({}, {"peft_type": "IA3"}, "IA3"),
        ({}, {"r": 8}, "whose rank is 8"),
        ({}, {"lora_alpha": "8"}, "lora_alpha must be a number"),
        ({}, {"use_rslora": "false"}, "use_rslora must be true or false"),
        ({}, {"rank_pattern": {"(": 4}}, "rank_pattern must be"),
        (pair(Q, rank=9), {"rank_pattern": {Q: 9}}, "--max-lora-rank 9"),
        (pair(Q, 32), {}, r"\[32, 64\], not \[64, 64\]"),
        (pair("model.layers.2.self_attn.q_proj"), {}, "layers.2.* not a linear layer"),
        (pair("model.layers.0.mlp.experts.0.up_proj"), {}, "an expert"),
        (EMBEDDING, {}, "an embedding.*engine serve"),
        ({f"{Q}.lora_B.weight": None}, {}, "only one of its two"),
        ({f"{Q}.lora_B.weight": torch.full((64, 4), torch.nan)}, {}, "not finite"),
        ({f"{Q}.lora_B.weight": torch.empty(0)}, {}, "empty tensors"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(64)}, {}, "lora_magnitude_vector"),
        ({"model.norm.weight": torch.ones(64)}, {"modules_to_save": ["norm"]}, "modules_to_save"),
        ({f"{Q}.base_layer.bias": torch.ones(64)}, {"bias": "all"}, "see bias"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused(
    llm, adapter, tensors, settings, message
):
    change_adapter(adapter[0], tensors, **settings)
    with pytest.raises(RequestError, match=message):
        generate(llm, adapter[0])


def test_missing_and_damaged_files_are_named(llm, adapter):
    folder = adapter[0]
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-8])
    for name, message in (WEIGHTS, "truncated"), (CONFIG, f"lacks {WEIGHTS}"), (None, CONFIG):
        with pytest.raises(RequestError, match=message):
            generate(llm, folder)
        if name:
            (folder / name).unlink()


@pytest.mark.parametrize(
    ("modules", "message"),
    [(["a"], "NAME=PATH"), (['{"name": "a"}'], "NAME=PATH"), (["a={}", "a={}"], "twice")],
)
def test_wrong_lora_modules_stop_the_start(base, adapter, modules, message):
    with pytest.raises(ConfigError, match=message):
        LLM(base[0], **LORA, lora_modules=[m.replace("{}", str(adapter[0])) for m in modules])


def test_a_plugin_of_1_0_merges_and_refuses_to_serve_side_by_side(base, adapter, monkeypatch):
    (plugins := adapter[0] / "plugins").mkdir()
    install_frozen_numpy(plugins, monkeypatch)
    check_merged(*adapter, platform="frozen-numpy")
    with pytest.raises(Unsupported, match=r"(?i)lora"):
        LLM(base[0], **LORA | {"platform": "frozen-numpy"})


def test_merging_unties_an_embedding_and_replaces_whole_tensors(adapter):
    folder, merged = adapter
    change_adapter(folder, EMBEDDING | {"model.norm.weight": torch.ones(64)})
    a, b = EMBEDDING.values()
    embedding = merged.model.embed_tokens
    embedding.weight = torch.nn.Parameter(embedding.weight + 2 * (b @ a).T)
    merged.model.norm.weight.data.fill_(1)
    check_merged(folder, merged)


def test_merging_takes_the_adapters_own_tokens_and_template(base, adapter):
    folder, merged = adapter
    shutil.copy(Path(base[0], "config.json"), folder)  # As some trainers do.
    tokenizer = AutoTokenizer.from_pretrained(base[0])
    tokenizer.add_tokens(["<a>", "<b>", "<c>"])
    tokenizer.chat_template = "<c>{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    table = merged.resize_token_embeddings(len(tokenizer), mean_resizing=False).weight.detach()
    change_adapter(folder, {"model.embed_tokens.weight": table, "lm_head.weight": table.clone()})
    with LLM(str(folder), **SETTINGS) as llm:
        (result,) = llm.chat([{"role": "user", "content": PROMPT}], SCORED)
    assert result.prompt_token_ids[0] == VOCAB_SIZE
    assert_matches(merged, result)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        (pair("model.layers.2.self_attn.q_proj"), {}, "its base does not have.*layers.2"),
        ({}, {"base_model_name_or_path": None}, "does not name its base"),
        ({}, {"base_model_name_or_path": "/gone/with/the/trainer"}, "base of the adapter"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(adapter, tensors, settings, message):
    change_adapter(adapter[0], tensors, **settings)
    with pytest.raises(ModelError, match=message):
        LLM(str(adapter[0]), **SETTINGS)


def test_merging_is_exact_over_bfloat16_and_reaches_the_fingerprint(base, tmp_path):
    rounded = load_reference(base[0]).bfloat16()
    rounded.save_pretrained(model := shutil.copytree(base[0], tmp_path / "base"))
    fingerprints = set()
    for seed in range(2):
        wanted = "model.layers.0.self_attn.v_proj".__eq__  # It is fused behind two that are not.
        merged = save_adapter(
            tmp_path / "a", load_reference(model), wanted, base=str(model), seed=seed
        )
        reader = ModelReader(Settings(model=str(tmp_path / "a")), {}, lambda: None)
        fingerprints.add(model_source(reader.definition()[0], reader.repository, 64).fingerprint)
    assert len(fingerprints) == 2
    with LLM(str(tmp_path / "a"), **SETTINGS) as llm:
        assert_matches(merged, llm.generate(PROMPT, SCORED)[0], tolerance=1e-4)


@pytest.mark.slow
def test_a_towers_adapter_is_refused_if_the_tower_runs_and_it_was_trained(tmp_path):
    model = save_family(tmp_path / "base", "mistral3")
    save_adapter(tmp_path / "a", load_reference(model), lambda name: "q_proj" in name)
    adapter, definition = find_adapter("a", Repository(str(tmp_path / "a"))), definition_of(model)
    text = changes_by_key(adapter, definition, set()).keys()
    assert text == {
        f"layers.{n}.self_attn.q_proj.weight" for n in range(len(definition.spec.layers))
    }
    with pytest.raises(ModelError, match=r"vision tower.*--language-model-only"):
        changes_by_key(adapter, definition, {Feature.INPUT_EMBEDDINGS})
    held = load_file(tmp_path / "a" / WEIGHTS).items()
    zeros = {n.removeprefix("base_model.model."): 0 * t for n, t in held if "lora_B" in n}
    change_adapter(tmp_path / "a", zeros)
    assert changes_by_key(adapter, definition, {Feature.INPUT_EMBEDDINGS}).keys() == text


def test_a_model_on_transformers_class_takes_an_adapter_only_merged(tmp_path):
    model = save_tiny_model(tmp_path / "base", "starcoder2")
    check_merged(tmp_path / "a", save_adapter(tmp_path / "a", load_reference(model), base=model))
    with pytest.raises(Unsupported, match="--enable-lora is not implemented"):
        LLM(model, **LORA)
