"""LoRA adapters over HTTP."""

import json

import pytest
import torch
from fastapi import FastAPI
from fastapi.testclient import TestClient

from engine.server.api.adapters import add_adapter_routes
from engine.server.errors import handle_errors
from engine.server.state import ServerState

from support.adapters import change_adapter, save_adapter
from support.models import load_reference, save_tiny_model
from support.servers import running_server

PROMPT, TOKENS = list(range(3, 43)), 5
SWITCH = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    model = save_tiny_model(folder / "base")
    models = {"base": load_reference(model)}
    for seed, name in enumerate(("sql", "org/chat", "later")):
        models[name] = save_adapter(folder / str(seed), models["base"], seed=seed)
    modules = f"sql={folder / '0'}", json.dumps({"name": "org/chat", "path": str(folder / "1")})
    flags = "--platform=cpu", "--dtype=float32", "--max-model-len=64", "--served-model-name=base"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(SWITCH, "True")
        with (
            running_server(model, *flags, "--enable-lora", "--lora-modules", *modules) as server,
            server.http() as http,
        ):
            yield http, models, folder


def greedy(model, prompt):
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=TOKENS, do_sample=False)
    return ids[0, len(prompt) :].tolist()


def complete(http, name):
    body = {"model": name, "prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0}
    return http.post("/v1/completions", json=body | {"return_token_ids": True})


def test_model_chooses_the_adapter_and_the_prefix_cache_keeps_them_apart(served):
    http, models, _ = served
    for is_again in (False, True):
        for name in ("base", "sql", "org/chat"):
            answer = complete(http, name).json()
            assert answer["model"] == name
            assert answer["choices"][0]["token_ids"] == greedy(models[name], PROMPT)
            assert bool(answer["usage"]["prompt_tokens_details"]["cached_tokens"]) == is_again


def test_chat_responses_and_messages_use_the_adapter_too(served):
    http, messages = served[0], [{"role": "user", "content": "Hello"}]
    texts = []
    for name in ("base", "sql"):
        body = {"model": name, "temperature": 0}
        chat = body | {"messages": messages, "max_tokens": 16}
        text = http.post("/v1/chat/completions", json=chat).json()["choices"][0]["message"][
            "content"
        ]
        assert http.post("/v1/messages", json=chat).json()["content"][0]["text"] == text
        response = http.post(
            "/v1/responses", json=body | {"input": messages, "max_output_tokens": 16}
        )
        assert response.json()["output"][0]["content"][0]["text"] == text
        texts.append(text)
    assert texts[0] != texts[1]


def test_models_lists_adapters_with_their_parent_and_root(served):
    http, _, folder = served
    cards = http.get("/v1/models").json()["data"]
    assert [(card["id"], card["parent"], card["root"]) for card in cards] == [
        ("base", None, str(folder / "base")),
        ("sql", "base", str(folder / "0")),
        ("org/chat", "base", str(folder / "1")),
    ]
    assert http.get("/v1/models/org/chat").json() == cards[2]


def test_loading_replacing_and_unloading_at_run_time(served):
    http, models, folder = served

    def load(name, path, **fields):
        body = {"lora_name": name, "lora_path": str(folder / path), **fields}
        return http.post("/v1/load_lora_adapter", json=body)

    def tokens():
        return complete(http, "later").json()["choices"][0]["token_ids"]

    assert complete(http, "later").status_code == 404
    assert load("later", "2").status_code == 200
    assert tokens() == greedy(models["later"], PROMPT)
    assert "load_inplace" in load("later", "0").json()["error"]["message"]
    assert "base model" in load("base", "0").json()["error"]["message"]
    change_adapter(folder / "2", use_dora=True)
    refusal = load("later", "2", load_inplace=True)
    assert refusal.status_code == 400 and "DoRA" in refusal.text
    assert tokens() == greedy(models["later"], PROMPT)
    assert load("later", "0", load_inplace=True).status_code == 200
    assert tokens() == greedy(models["sql"], PROMPT)
    for status in (200, 404):
        assert (
            http.post("/v1/unload_lora_adapter", json={"lora_name": "later"}).status_code == status
        )
    assert complete(http, "later").status_code == 404


def test_an_adapter_that_changed_on_disk_fails_only_its_own_requests(served):
    http, models, folder = served
    save_adapter(folder / "3", models["base"], seed=3)
    http.post("/v1/load_lora_adapter", json={"lora_name": "x", "lora_path": str(folder / "3")})
    save_adapter(folder / "3", models["base"], seed=4)
    assert "has changed on disk" in complete(http, "x").json()["error"]["message"]
    assert complete(http, "sql").json()["choices"][0]["token_ids"] == greedy(models["sql"], PROMPT)
    http.post("/v1/unload_lora_adapter", json={"lora_name": "x"})


@pytest.mark.parametrize("route", ["/v1/load_lora_adapter", "/v1/unload_lora_adapter"])
def test_run_time_changes_are_off_by_default(monkeypatch, route):
    monkeypatch.delenv(SWITCH, raising=False)
    handle_errors(app := FastAPI())
    add_adapter_routes(app, ServerState())
    answer = TestClient(app).post(route, json={"lora_name": "a", "lora_path": "b"})
    assert answer.status_code == 404 and SWITCH in answer.text
