"""A stand-in for the hub on loopback, with one model under any name."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

OLD, NEW = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        commit = hub.main if revision == "main" else revision
        content = hub.commits.get(commit, {}).get(name)
        if "/tree/" in self.path:
            files = hub.commits[hub.main].items()
            listing = [{"type": "file", "path": p, "size": len(c), "oid": OLD} for p, c in files]
            content = json.dumps(listing).encode()
        status, code = hub.failure or ((404, hub.no_file_code) if content is None else (200, ""))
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
        content = self.do_HEAD()
        if name := self.path.partition("/resolve/")[2].partition("/")[2]:
            (self.server.previewed if self.headers["Range"] else self.server.sent).append(name)
            self.server.main = self.server.pushed or self.server.main
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(commits={}, main=OLD, pushed=None, failure=None, asked=[])
        vars(server).update(sent=[], previewed=[], no_file_code="EntryNotFound")
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        # transformers keeps a client, and with it the endpoint of the first test that used it.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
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
