"""Trained models, and tiny ones as sentence-transformers saves them today. Run by `./dev peers`."""

from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dropout, LayerNorm, Pooling

from engine import LLM

from support.models import byte_tokenizer, save_tiny_model
from support.pooling import TEXTS, save_pooling_model

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
PASSAGES = [
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "Köln liegt am Rhein. 東京は大きい。🙂 [SEP]",
    " ",
    "The river froze, and the city's people walked across it. " * 60,
]
PLATFORMS = [
    pytest.param(name, marks=pytest.mark.skipif(not find_spec(package), reason="not installed"))
    for name, package in [
        ("cpu", "engine"),
        ("native", "engine_native"),
        ("openvino", "engine_openvino"),
    ]
]
TASKS = {
    "classifier": {"transformer_task": "sequence-classification"},
    "language model": {"transformer_task": "text-generation"},
}
CUT = {"truncate_prompt_tokens": -1, "use_tqdm": False}


def start(model, platform="cpu"):
    settings = {"runner": "pooling", "dtype": "float32", "kv_cache_memory_bytes": 64 << 20}
    return LLM(str(model), platform=platform, **settings)


def embeddings(model, texts, platform="cpu"):
    with start(model, platform) as llm:
        return np.array([result.outputs.embedding for result in llm.embed(texts, **CUT)])


def scores(model, query, documents, platform="cpu"):
    with start(model, platform) as llm:
        return np.array([result.outputs.score for result in llm.score(query, documents, **CUT)])


@cache
def expected(model):
    if model == EMBEDDER:
        return SentenceTransformer(model, device="cpu").encode(PASSAGES)
    return CrossEncoder(model, device="cpu").predict([(QUERY, text) for text in PASSAGES])


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_trained_embedder(platform):
    assert embeddings(EMBEDDER, PASSAGES, platform) == pytest.approx(expected(EMBEDDER), abs=1e-3)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_trained_reranker(platform):
    found = scores(RERANKER, QUERY, PASSAGES, platform)
    assert found == pytest.approx(expected(RERANKER), abs=1e-3)


@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_every_module_of_an_embedder(tmp_path, model_type):
    """The decoder has a chat template, which each text then goes through."""
    base = save_pooling_model(tmp_path / "base", model_type)
    modules = [
        Transformer(base, max_seq_length=40, do_lower_case=False),
        Pooling(64, Pooling.POOLING_MODES, include_prompt=False),
        Dense(6 * 64, 32, activation_function=torch.nn.GELU(), use_residual=True),
        Dropout(),
        LayerNorm(32),
        Normalize(),
        Dense(32, 32, bias=False, use_residual=True),
    ]
    prompts = {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}
    SentenceTransformer(modules=modules, **prompts).save(str(tmp_path), create_model_card=False)
    reference = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    assert embeddings(tmp_path, TEXTS) == pytest.approx(reference, abs=1e-4)


@pytest.mark.parametrize("kind", ["classifier", "pooled", "language model"])
def test_every_kind_of_cross_encoder(tmp_path, kind):
    if kind == "classifier":
        modules = [Transformer(save_pooling_model(tmp_path / "base", labels=1), **TASKS[kind])]
    elif kind == "pooled":
        score = Dense(64, 1, activation_function=None, module_output_name="scores")
        modules = [Transformer(save_pooling_model(tmp_path / "base")), Pooling(64, "cls"), score]
    else:
        base, tokenizer = save_tiny_model(tmp_path / "base", "qwen3"), byte_tokenizer()
        tokenizer.pad_token = "</s>"
        tokenizer.save_pretrained(base)
        generating = {"chat_template": {"add_generation_prompt": True}}
        modules = [Transformer(base, **TASKS[kind], processing_kwargs=generating), LogitScore(7, 9)]
    prompts = {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}
    saved = CrossEncoder(modules=modules, activation_fn=torch.nn.Tanh(), **prompts)
    saved.save(str(tmp_path), create_model_card=False)
    documents = [*TEXTS, "long " * 200]
    reference = CrossEncoder(str(tmp_path), device="cpu").predict([("cat", d) for d in documents])
    assert scores(tmp_path, "cat", documents) == pytest.approx(reference, abs=1e-4)
