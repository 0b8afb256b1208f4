"""Keeps the clients on loopback, and records what the server at `$SERVER_URL` sends them."""

import os
import sys
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from support.apis import KEY

# Each of these is read at import, or else the client reports or looks something up by itself.
_OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LITELLM_OFFLINE_MODE": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_MODE": "PRODUCTION",  # Or it reads any .env above it.
    "HF_HUB_OFFLINE": "1",
    "NO_PROXY": "127.0.0.1",
}
_elsewhere = []


def _only_loopback(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        _elsewhere.append(host)  # A client may swallow the error.
        raise OSError(f"The clients may reach only 127.0.0.1, and not {host}.")


for name in [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_"))]:
    del os.environ[name]
os.environ.update(_OFFLINE)
sys.addaudithook(_only_loopback)


class _Recorder(BaseHTTPRequestHandler):
    def do_POST(self):
        upstream = HTTPConnection(urlsplit(os.environ["SERVER_URL"]).netloc, timeout=120)
        body = self.rfile.read(int(self.headers["Content-Length"]))
        upstream.request("POST", self.path, body, dict(self.headers))
        with upstream.getresponse() as response:
            self.send_response(response.status)
            self.send_header("Content-Type", response.headers["Content-Type"])
            self.end_headers()
            self.server.answers.append((urlsplit(self.path).path, received := bytearray()))
            while part := response.read1():
                received += part
                self.wfile.write(part)
        upstream.close()

    def log_message(self, *_):
        pass


@contextmanager
def recording_proxy(monkeypatch):
    """Its `answers` are the path and the bytes of each, and its `url` is where clients go."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Recorder) as proxy:
        proxy.url, proxy.answers = f"http://127.0.0.1:{proxy.server_port}", []
        for maker, path in (("OPENAI", "/v1"), ("ANTHROPIC", "")):
            monkeypatch.setenv(f"{maker}_BASE_URL", proxy.url + path)
            monkeypatch.setenv(f"{maker}_API_KEY", KEY)
        threading.Thread(target=proxy.serve_forever, args=(0.05,)).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
    assert not _elsewhere
