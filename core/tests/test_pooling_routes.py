"""`/v1/embeddings`, `/v1/rerank`, `/score` and `/classify`."""

import base64
import logging
from contextlib import contextmanager

import httpx
import numpy as np
import openai
import pytest
from transformers import AutoTokenizer

from support.in_process import serving
from support.pooling import TEXTS, class_logits, mean_embeddings, save_embedder, save_pooling_model


@contextmanager
def client_of(model):
    with (
        serving(model, "tiny", "key") as server,
        httpx.Client(base_url=server.url, headers={"x-api-key": "key"}, timeout=120) as http,
    ):
        http.model = model
        yield http


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    files = {"prompts": {"query": "query: "}}
    with client_of(save_embedder(tmp_path_factory.mktemp("embedder"), model=files)) as http:
        yield http


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with client_of(save_pooling_model(tmp_path_factory.mktemp("reranker"), labels=1)) as http:
        yield http


def post(http, route, **body):
    response = http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def vectors(http, **body):
    return np.array([item["embedding"] for item in post(http, "/v1/embeddings", **body)["data"]])


def near(expected):
    return pytest.approx(np.asarray(expected), abs=1e-4)


def test_the_openai_client(embedder):
    client = openai.OpenAI(base_url=f"{embedder.base_url}/v1", api_key="key")
    expected = mean_embeddings(embedder.model, TEXTS * 5)
    token_ids = AutoTokenizer.from_pretrained(embedder.model)(TEXTS * 5).input_ids
    for given in TEXTS * 5, token_ids:
        answer = client.embeddings.create(model="tiny", input=given)
        assert [item.index for item in answer.data] == list(range(20))
        assert np.array([item.embedding for item in answer.data]) == near(expected)
        assert answer.usage.prompt_tokens == sum(map(len, token_ids))
    (short,) = client.embeddings.create(model="tiny", input=token_ids[0], dimensions=8).data
    assert short.embedding == near(expected[0, :8] / np.linalg.norm(expected[0, :8]))


def test_options(embedder):
    (expected,) = mean_embeddings(embedder.model, ["query: a cat"])
    assert vectors(embedder, input="a cat", prompt_name="query")[0] == near(expected)
    assert vectors(embedder, input="a cat", instruction="query: ")[0] == near(expected)
    (raw,) = vectors(embedder, input="query: a cat", normalize=False)
    assert np.linalg.norm(raw) > 2 and raw / np.linalg.norm(raw) == near(expected)
    form = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    (text,) = vectors(embedder, input="query: a cat", **form)
    assert np.frombuffer(base64.b64decode(text), ">f2") == pytest.approx(expected, abs=1e-3)


def test_truncation_keeps_the_special_tokens_and_reads_only_what_it_needs(embedder):
    text = "a b c" + " " * 3000 + "d " * 2_000_000 + "x y"
    for side, kept in (None, "a b c d"), ("left", "d d x y"):
        found = vectors(embedder, input=text, truncate_prompt_tokens=6, truncation_side=side)
        assert found == near(mean_embeddings(embedder.model, [kept]))


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank(reranker, route):
    expected = class_logits(reranker.model, [("cat", text) for text in TEXTS]).sigmoid()[:, 0]
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    results = post(reranker, route, query="cat", documents=documents, top_n=3)["results"]
    best = expected.argsort(descending=True)[:3].tolist()
    assert [(r["index"], r["document"]["text"]) for r in results] == [(i, TEXTS[i]) for i in best]
    assert [result["relevance_score"] for result in results] == near(expected[best])
    results = post(reranker, route, query="cat", documents=TEXTS, return_documents=False)["results"]
    assert [set(result) for result in results] == [{"index", "relevance_score"}] * len(TEXTS)


@pytest.mark.parametrize(
    "names", [("queries", "documents"), ("queries", "items"), ("text_1", "text_2")]
)
def test_score(reranker, embedder, names):
    body = dict(zip(names, (TEXTS, TEXTS[::-1]), strict=True))
    logits = class_logits(reranker.model, list(zip(TEXTS, TEXTS[::-1], strict=True)))[:, 0]
    found = post(reranker, "/score", **body, use_activation=False)["data"]
    assert [item["score"] for item in found] == near(logits)
    units = mean_embeddings(embedder.model, TEXTS)
    found = post(embedder, "/v1/score", **body | {names[0]: TEXTS[0]})["data"]
    assert [item["score"] for item in found] == near(units[::-1] @ units[0])


def test_classify(tmp_path):
    with client_of(save_pooling_model(tmp_path, "qwen3", labels=3)) as http:
        found = post(http, "/classify", input=TEXTS)["data"]
        found += post(http, "/classify", messages=[{"role": "user", "content": "Hi"}])["data"]
        refusal = http.post("/score", json={"text_1": "a", "text_2": "b"})
    expected = class_logits(tmp_path, [*TEXTS, "[user]Hi"]).softmax(-1)
    assert np.array([item["probs"] for item in found]) == near(expected)
    assert [item["label"] for item in found] == [f"class {i}" for i in expected.argmax(-1)]
    assert refusal.status_code == 400 and "3 labels" in refusal.text


@pytest.mark.parametrize(
    ("server", "route", "body", "message"),
    [
        ("embedder", "/v1/embeddings", {"input": ["a", "b" * 63]}, "is 64 tokens, but input 1"),
        ("embedder", "/v1/embeddings", {"input": [5] * 65}, "truncate_prompt_tokens"),
        ("embedder", "/v1/embeddings", {"input": " " * 2_000_000}, "white space"),
        ("embedder", "/v1/embeddings", {"input": [[5], []]}, "Input 1 is empty"),
        ("embedder", "/v1/embeddings", {"input": [5, 260]}, "no token id"),
        ("embedder", "/v1/embeddings", {"input": []}, "0 inputs"),
        ("embedder", "/v1/embeddings", {"input": ["a"] * 2049}, "from 1 to 2048"),
        ("embedder", "/v1/embeddings", {}, "either input or messages"),
        ("embedder", "/v1/embeddings", {"input": "a", "dimensions": 65}, "from 1 to 64"),
        ("embedder", "/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "no room"),
        ("embedder", "/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "or -1"),
        ("embedder", "/v1/embeddings", {"input": "a", "prompt_name": "x"}, "one of: query"),
        ("embedder", "/v1/embeddings", {"input": [5], "prompt_name": "query"}, "before texts"),
        ("embedder", "/classify", {"input": "a"}, "has no classes"),
        ("embedder", "/v1/completions", {"prompt": "a"}, "generate"),
        ("embedder", "/v1/chat/completions", {"messages": [{"role": "user"}]}, "generate"),
        ("reranker", "/v1/embeddings", {"input": "a"}, "gives no embeddings"),
        ("reranker", "/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "2 queries and 3"),
        ("reranker", "/rerank", {"query": "a" * 31, "documents": ["b" * 31]}, "is 64 tokens"),
        ("reranker", "/rerank", {"query": "a" * 9000, "documents": ["b"] * 2000}, "Split"),
        ("reranker", "/rerank", {"query": "", "documents": [""], "rank_fields": ["a"]}, "rank_f"),
    ],
)
def test_refusals(request, server, route, body, message):
    response = request.getfixturevalue(server).post(route, json=body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_the_key_the_log_and_the_metrics(embedder, caplog):
    def counted():
        lines = embedder.get("/metrics").text.splitlines()
        return sum(float(x.split()[-1]) for x in lines if x.startswith("vllm:prompt_tokens_total"))

    assert httpx.post(f"{embedder.base_url}/score", json={}).status_code == 401
    assert embedder.post("/v1/embeddings", json={"model": "other", "input": "a"}).status_code == 404
    before = counted()
    with caplog.at_level(logging.INFO, "engine"):
        vectors(embedder, input=["ab", "c"])
        assert counted() - before == 7
    assert "POST /v1/embeddings 200" in caplog.text and "prompt_tokens=7" in caplog.text


def test_a_model_that_generates_says_how_to_pool(tiny_model):
    with client_of(tiny_model) as http:
        response = http.post("/v1/embeddings", json={"input": "a"})
    assert response.status_code == 400 and "--runner pooling" in response.text
