"""Tiny models that pool, against transformers; and what their files may say."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GPTNeoXConfig

from engine import LLM
from engine._errors import ConfigError, ModelError
from engine.contract import Batch
from engine.models.checkpoints.repository import DownloadError, Repository
from engine.models.config import read_config
from engine.models.pooling.conversion import Conversion
from engine.models.pooling.pool import load_pool
from engine.models.pooling.sentence_files import read_sentence_files
from engine.models.registry import define

from support.models import load_reference, save_tiny_model
from support.pooling import (
    POSITIONS,
    TEXTS,
    add_modules,
    class_logits,
    hidden_states,
    mean_embeddings,
    save_pooling_model,
    write_json,
)

MEAN = "Pooling", {"pooling_mode": "mean"}
PAIRS = [("a cat", text) for text in TEXTS]


def start(model, **settings):
    return LLM(model, platform="cpu", dtype="float32", kv_cache_memory_bytes=1 << 20, **settings)


def embedded(llm, texts, **options):
    return np.array([r.outputs.embedding for r in llm.embed(texts, use_tqdm=False, **options)])


def scored(llm, pairs, **options):
    results = llm.score(*map(list, zip(*pairs, strict=True)), use_tqdm=False, **options)
    return np.array([result.outputs.score for result in results])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def near(expected):
    return pytest.approx(np.asarray(expected), abs=1e-4)


def defined(folder, overrides=None, **conversion):
    repository = Repository(str(folder))
    return define(
        read_config(repository, overrides=overrides),
        repository,
        overrides=overrides,
        conversion=Conversion(**conversion),
        sentence_files=read_sentence_files(repository),
    )


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_pooling_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def folder(encoder, tmp_path):
    return shutil.copytree(encoder, tmp_path / "model")


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "camembert", "qwen3", "granite"])
def test_mean_embeddings(tmp_path, model_type):
    changes = {"logits_scaling": 4.0} if model_type == "granite" else {}
    model = add_modules(
        save_pooling_model(tmp_path, model_type, **changes), MEAN, ("Normalize", None)
    )
    texts = [*TEXTS, "z" * (POSITIONS - 2)] * 2
    with start(model, max_num_batched_tokens=POSITIONS + 9) as llm:
        assert embedded(llm, texts) == near(mean_embeddings(model, texts))


@pytest.mark.parametrize("model_type", ["bert", "roberta", "qwen3"])
def test_a_cross_encoder(tmp_path, model_type):
    model = save_pooling_model(tmp_path, model_type, labels=1)
    long = [("q" * 9, "d" * 90), ("q" * 90, "d" * 9), ("qu" * 35, "do" * 45), ("qu" * 45, "d" * 70)]
    with start(model) as llm:
        assert scored(llm, PAIRS) == near(class_logits(model, PAIRS).sigmoid()[:, 0])
        expected = class_logits(model, long, truncation=True, max_length=40).sigmoid()[:, 0]
        assert scored(llm, long, truncate_prompt_tokens=40) == near(expected)


@pytest.mark.parametrize("model_type", ["xlm-roberta", "gpt2"])
def test_a_classifier(tmp_path, model_type):
    model = save_pooling_model(tmp_path, model_type, labels=3)
    texts = [*TEXTS, "Padded.</s></s>"]
    with start(model) as llm:
        found = [result.outputs.probs for result in llm.classify(texts, use_tqdm=False)]
    assert np.array(found) == near(class_logits(model, texts).softmax(-1))


def test_an_old_checkpoint_with_other_heads_gives_its_first_token(encoder, folder):
    tensors = {
        "cls.predictions.bias": torch.zeros(3),
        "bert.embeddings.position_ids": torch.ones(3),
    }
    for name, tensor in load_file(folder / "model.safetensors").items():
        old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        tensors[f"bert.{old}"] = tensor
    save_file(tensors, folder / "model.safetensors")
    with start(str(folder), hf_overrides={"architectures": ["BertForMaskedLM"]}) as llm:
        expected = unit(np.array([rows[0] for rows in hidden_states(encoder, TEXTS)]))
        assert embedded(llm, TEXTS) == near(expected)


def test_a_converted_decoder_gives_its_last_token_in_chunks_and_from_the_cache(tiny_model):
    texts = ["One beginning for both, which fills blocks. " + text for text in TEXTS]
    expected = unit(np.array([rows[-1] for rows in hidden_states(tiny_model, texts)]))
    with start(tiny_model, convert="embed", max_num_batched_tokens=24) as llm:
        assert embedded(llm, texts) == near(expected)
        assert embedded(llm, texts) == near(expected)


@pytest.mark.parametrize("tied", [False, True])
def test_a_language_model_reranks_by_two_tokens(tmp_path, tied):
    model = save_tiny_model(tmp_path, "qwen3", head_dim=16, tie_word_embeddings=tied)
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["n", "y"],
        "is_original_qwen3_reranker": True,
    }
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}?"
    reference, tokenizer = load_reference(model), AutoTokenizer.from_pretrained(model)

    def chance_of_yes(text, **options):
        with torch.no_grad():
            logits = reference(**tokenizer(text, return_tensors="pt", **options)).logits[0, -1]
        return logits[tokenizer.convert_tokens_to_ids(["n", "y"])].softmax(0)[1]

    with start(model, hf_overrides=overrides, chat_template=template if tied else None) as llm:
        if not tied:
            assert scored(llm, PAIRS) == near([chance_of_yes(q + d) for q, d in PAIRS])
            return
        # The template's end outlives the cut, and a document cannot write a special token.
        plain = {"add_special_tokens": False, "split_special_tokens": True}
        expected = chance_of_yes("<query>cat<document></s>dddddd?", **plain)
        assert scored(llm, [("cat", "</s>" + "d" * 99)], truncate_prompt_tokens=31) == near(
            [expected]
        )


def test_prompt_lower_case_and_length_come_from_the_files(encoder, folder):
    add_modules(
        folder,
        ("Pooling", {"pooling_mode_mean_tokens": True, "include_prompt": False}),
        transformer={"max_seq_length": 20, "do_lower_case": True},
        model={"prompts": {"query": "Ask: "}, "default_prompt_name": "query"},
    )
    cut = hidden_states(
        encoder, [f"ask: {t.lower()}" for t in TEXTS], truncation=True, max_length=20
    )
    with start(str(folder)) as llm:
        found = embedded(llm, TEXTS, truncate_prompt_tokens=-1)
    assert found == near([rows[len("[ask:") :].mean(0) for rows in cut])


@pytest.mark.parametrize("filename", ["model.safetensors", "pytorch_model.bin"])
def test_pooling_modes_and_dense_layers(folder, filename):
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    dense = {"in_features": 6 * 64, "out_features": 8}
    add_modules(folder, ("Pooling", {"pooling_mode": modes}), ("Dense", dense), ("Normalize", None))
    torch.manual_seed(0)
    weight, bias = (torch.randn(8, 6 * 64) / 40).bfloat16(), torch.randn(8).half()
    save = save_file if filename.endswith("safetensors") else torch.save
    save({"linear.weight": weight, "linear.bias": bias}, folder / "2_Dense" / filename)
    pooler, rows = defined(folder).pooler, torch.randn(7, 64)

    def expected(x):
        ranks = torch.arange(1.0, len(x) + 1)
        parts = x[0], x.amax(0), x.mean(0), x.sum(0) / len(x) ** 0.5, ranks @ x / ranks.sum(), x[-1]
        return unit((weight.float() @ torch.cat(parts) + bias).tanh().numpy())

    batch = Batch(
        token_ids=None,
        positions=np.array([0, 1, 2, 0, 1, 2, 3]),
        query_start=np.array([0, 3, 7]),
        past_lens=None,
        block_tables=None,
        logit_rows=np.arange(7),
    )
    found = pooler.finish(load_pool(pooler, Repository(str(folder)))(rows.numpy(), batch))
    assert found == near([expected(rows[:3]), expected(rows[3:])])
    (folder / "2_Dense" / filename).write_bytes(b"damaged")
    with pytest.raises(ModelError, match=f"Cannot read .*{filename}"):
        load_pool(pooler, Repository(str(folder)))


@pytest.mark.parametrize(
    ("modules", "files", "message"),
    [
        ([MEAN, ("LSTM", None)], {}, "has LSTM, which is not implemented"),
        ([], {}, "no Pooling"),
        ([("Pooling", None)], {}, "lacks 1_Pooling/config.json"),
        ([("Pooling", {"pooling_mode": "median"})], {}, "pooling_mode = 'median'"),
        ([MEAN, ("Dense", {"in_features": 9, "out_features": 2})], {}, "takes 9 values"),
        ([MEAN, ("Dense", {"in_features": 64})], {}, "sentence-transformers file.*out_features"),
        ([MEAN, ("Normalize", {"module_input_name": "token_embeddings"})], {}, "token_embeddings"),
        ([MEAN], {"model": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ([MEAN], {"transformer": {"transformer_task": "fill-mask"}}, "fill-mask"),
        ([MEAN], {"transformer": {"config_args": {"hidden_act": "relu"}}}, "config_args"),
        ([MEAN], {"transformer": {"max_seq_length": -4}}, "length limit is -4"),
    ],
)
def test_files_that_are_refused(folder, modules, files, message):
    with pytest.raises(ModelError, match=message):
        defined(add_modules(folder, *modules, **files))


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ({"type": "x"}, "not a list of modules"),
        ([{"type": "pylate.models.Dense", "path": "1_Dense"}], "has pylate.models.Dense"),
        ([{"type": "sentence_transformers.models.Pooling", "path": "../1"}], "outside the model"),
    ],
)
def test_lists_of_modules_that_are_refused(folder, listed, message):
    write_json(folder, "modules.json", listed)
    with pytest.raises(ModelError, match=message):
        defined(folder)


def test_files_with_a_bom_and_crlf(folder):
    expected = defined(add_modules(folder, MEAN, transformer={"max_seq_length": 9}))
    for name in ("modules.json", "1_Pooling/config.json", "sentence_bert_config.json"):
        text = json.dumps(json.loads((folder / name).read_text()), indent=1)
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert defined(folder) == expected


@pytest.mark.parametrize(
    ("overrides", "flags", "message"),
    [
        ({"position_embedding_type": "relative_key"}, {}, "relative_key"),
        ({"architectures": ["BertForTokenClassification"]}, {}, "--convert embed"),
        (None, {"runner": "generate"}, "an encoder"),
        (None, {"convert": "classify"}, "trained to classify"),
        (None, {"pooler_config": {"pooling_type": "ALL"}}, "one of CLS, LAST, MEAN"),
        (None, {"pooler_config": {"normalise": True}}, "Did you mean normalize"),
        (None, {"pooler_config": {"dimensions": 65}}, "at most 64"),
    ],
)
def test_settings_that_are_refused(folder, overrides, flags, message):
    settings = json.loads((folder / "config.json").read_text())
    write_json(folder, "config.json", settings | (overrides or {}))
    with pytest.raises((ModelError, ConfigError), match=message):
        defined(folder, **flags)


def test_hidden_states_of_another_width_are_refused(tmp_path):
    with pytest.raises(ModelError, match="word_embed_proj_dim = 32"):
        defined(save_tiny_model(tmp_path, "opt", word_embed_proj_dim=32), convert="embed")


def test_the_flag_outranks_the_files(folder):
    add_modules(folder, MEAN, ("Normalize", None))
    pooler = defined(folder, pooler_config={"pooling_type": "CLS", "normalize": False}).pooler
    assert pooler.modes == ("cls",)
    assert pooler.finish(np.array([3.0, 4.0])) == near([3, 4])
    assert pooler.finish(np.array([3.0, 4.0]), use_activation=True) == near([0.6, 0.8])


def test_a_cross_encoders_own_activation(tmp_path):
    save_pooling_model(tmp_path, labels=1)
    stated = {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}
    assert defined(tmp_path).pooler.activation == "sigmoid"
    assert defined(tmp_path, stated).pooler.activation == "identity"


def test_a_decoder_generates_unless_something_says_otherwise(tiny_model, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    assert defined(folder).pooler is None
    assert defined(folder, runner="pooling").pooler.modes == ("lasttoken",)
    headless = {"architectures": ["LlamaModel"]}
    assert defined(folder, headless).pooler is None
    add_modules(folder, MEAN)
    assert defined(folder, runner="pooling").pooler.modes == ("mean",)
    assert defined(folder, headless).pooler.modes == ("mean",)
    assert defined(folder, headless, runner="generate").pooler is None
    # Release 1.0 generated from these.
    for with_head in ({}, {"architectures": None}, headless | {"tie_word_embeddings": True}):
        assert defined(folder, with_head).pooler is None
    assert defined(folder, {"classifier_from_token": ["n", "y"]}).pooler is None

    def find(self, name):
        if name == "modules.json":
            raise DownloadError("The hub is down.")
        return Path(self.name, name)

    monkeypatch.setattr(Repository, "find", find)
    assert defined(folder).pooler is None
    with pytest.raises(ModelError, match="The hub is down"):
        defined(folder, runner="pooling")


def test_a_modules_json_that_cannot_be_used_stops_no_language_model(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    write_json(folder, "modules.json", {"of": "another tool"})
    assert defined(folder).pooler is defined(folder, runner="generate").pooler is None
    with pytest.raises(ModelError, match="not a list of modules"):
        defined(folder, {"architectures": ["LlamaModel"]})
    with pytest.raises(ModelError, match="not a list of modules"):
        defined(folder, runner="pooling")
    add_modules(folder, MEAN)
    GPTNeoXConfig(architectures=["GPTNeoXForCausalLM"], num_hidden_layers=1).save_pretrained(folder)
    assert defined(folder).pooler is None
    with pytest.raises(ModelError, match="not implemented for the model_type gpt_neox"):
        defined(folder, runner="pooling")


@pytest.mark.slow
def test_a_cross_encoder_over_two_ranks(tmp_path):
    model = save_pooling_model(tmp_path, labels=1)
    with start(model, tensor_parallel_size=2) as llm:
        assert scored(llm, PAIRS) == near(class_logits(model, PAIRS).sigmoid()[:, 0])
