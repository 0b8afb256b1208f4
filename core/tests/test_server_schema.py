"""Requests that schemathesis makes up from the OpenAPI document."""

import subprocess
import sys

import pytest

from support.servers import running_server

ROUTES = (
    *("/v1/completions", "/v1/chat/completions", "/v1/responses"),
    *("/v1/messages", "/v1/messages/count_tokens", "/tokenize", "/detokenize"),
)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_no_generated_request_gets_a_5xx(tiny_model, tmp_path):
    # A short context bounds the work that any one request can ask for.
    with running_server(tiny_model, "--platform", "cpu", "--max-model-len", "48") as server:
        # Without this, nearly all requests would stop at the model's name or the messages' shape.
        (tmp_path / "hooks.py").write_text(HOOKS)
        (tmp_path / "schemathesis.toml").write_text('hooks = "hooks.py"\n')
        options = "--checks not_a_server_error --seed 7 --max-examples 30 --request-timeout 120"
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        run = subprocess.run(
            [*command, *options.split(), "--phases", "coverage,fuzzing"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        log = server.log.read_text()
        assert run.returncode == 0, run.stdout + run.stderr
        assert "Traceback" not in log
        for route in ROUTES:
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
        if body.get("prompt") == "":
            body["prompt"] = "Hi"
"""
