"""Requests that schemathesis makes up from the OpenAPI document."""

import logging
import subprocess
import sys

import pytest

from support.in_process import serving
from support.pooling import save_pooling_model
from support.servers import running_server

GENERATING = (
    *("/v1/completions", "/v1/chat/completions", "/v1/responses"),
    *("/v1/messages", "/v1/messages/count_tokens", "/tokenize", "/detokenize"),
)
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def test_no_generated_request_gets_a_5xx(tiny_model, tmp_path):
    # A short context bounds the work that any one request can ask for.
    with running_server(tiny_model, "--platform", "cpu", "--max-model-len", "48") as server:
        # Such a model refuses all these alike, so one stands for them.
        fuzz(server.url, tmp_path, "--exclude-path-regex", "rerank|score|classify")
        check_log(server.log.read_text(), GENERATING)


@pytest.mark.parametrize(
    ("labels", "routes"), [(0, ("/v1/embeddings", "/score")), (1, ("/v1/rerank", "/classify"))]
)
def test_nor_does_one_to_a_model_that_pools(tmp_path, caplog, labels, routes):
    with serving(save_pooling_model(tmp_path / "model", labels=labels), "tiny", "key") as server:
        caplog.set_level(logging.INFO, "engine")
        chosen = f"--include-path-regex=^({'|'.join(routes)})$"
        fuzz(server.url, tmp_path, chosen, "--header=x-api-key: key", "--max-examples=15")
    check_log(caplog.text, routes)


def fuzz(url, folder, *more):
    # Without this, nearly all requests would stop at the model's name or the messages' shape.
    (folder / "hooks.py").write_text(HOOKS)
    (folder / "schemathesis.toml").write_text('hooks = "hooks.py"\n')
    options = "--checks not_a_server_error --seed 7 --max-examples 30 --request-timeout 120"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json"]
    run = subprocess.run(
        [*command, *options.split(), *more, "--phases", "coverage,fuzzing"],
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr


def check_log(log, routes):
    assert "Traceback" not in log
    for route in routes:
        assert f"POST {route} 200" in log and f"POST {route} 400" in log


HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(body := case.body, dict):
        if isinstance(body.get("model"), str):
            del body["model"]
        if body.get("messages") in ([], [{}]):
            body["messages"] = [{"role": "user", "content": "Hi"}]
        if body.get("input") in ([], [{}]):
            body["input"] = "Hi"
        if case.path in ("/v1/embeddings", "/classify") and not body.get("input"):
            body.update(input="Hi", messages=None)
        if body.get("documents") == []:
            body["documents"] = ["Hi"]
        if body.get("prompt") == "":
            body["prompt"] = "Hi"
"""
