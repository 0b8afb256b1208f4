"""The hub's client against a stand-in on loopback: which commit is read, and what errors advise."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

from engine import LLM, ModelError, SamplingParams
from engine.models.checkpoints.repository import Repository

OLD, NEW = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        commit = hub.main if revision == "main" else revision
        content = hub.commits.get(commit, {}).get(name)
        status, code = hub.failure or ((404, "EntryNotFound") if content is None else (200, ""))
        if name:
            hub.asked.append((revision, name))
        self.send_response(status)
        content = content if status == 200 else b""
        headers = {"X-Repo-Commit": commit, "X-Error-Code": code, "Content-Length": len(content)}
        for key, value in {**headers, "ETag": hashlib.sha1(content).hexdigest()}.items():
            self.send_header(key, str(value))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())
        self.server.main = self.server.pushed or self.server.main

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(commits={}, main=OLD, pushed=None, failure=None, asked=[])
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(file_download, "_DEFAULT_RETRY_ON_STATUS_CODES", ())
        _http.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
        _http.close_session()


@pytest.mark.parametrize(
    ("status", "code", "token", "advice", "not_advice"),
    [
        (403, "GatedRepo", "hf_made_up", "token's account has no access", "set HF_TOKEN"),
        (401, "GatedRepo", "", "gated: ask for access.*set HF_TOKEN", "Check the name"),
        (403, "", "hf_made_up", "token has permission", "set HF_TOKEN"),
        (401, "RepoNotFound", "hf_made_up", "still valid", "set HF_TOKEN"),
        (401, "RepoNotFound", "", "Check the name.*set HF_TOKEN", "later"),
        (503, "", "", "answered 503.*try again later", "Check the name"),
        (429, "", "", "answered 429.*try again later", "Check the name"),
    ],
)
def test_advice_fits_the_answer(
    hub, tmp_path, monkeypatch, status, code, token, advice, not_advice
):
    hub.failure = status, code
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(ModelError, match=advice) as raised:
        Repository("some/model", download_dir=str(tmp_path)).find("config.json")
    assert not_advice not in str(raised.value)


def test_a_push_during_a_start_does_not_mix_two_commits(hub, tiny_model, tiny_llm, tmp_path):
    files = {path.name: path.read_bytes() for path in Path(tiny_model).iterdir()}
    hub.commits, hub.pushed = {OLD: files, NEW: dict.fromkeys(files, b"damaged")}, NEW
    params = SamplingParams(temperature=0, max_tokens=4)

    def start():
        with LLM("some/model", platform="cpu", download_dir=tmp_path) as llm:
            return llm.generate("Hi", params)[0].outputs[0].text

    assert start() == tiny_llm.generate("Hi", params)[0].outputs[0].text
    hub.main, hub.pushed, hub.asked = OLD, None, []
    start()
    assert hub.asked == [("main", "config.json")]
    hub.main = NEW
    with pytest.raises(ModelError, match="cannot be read as JSON"):
        start()
