"""The HTTP client with which `engine chat` and `engine bench` call a running server."""

import json
import os
from argparse import Namespace
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from engine._errors import ConfigError
from engine._settings import Settings, flag_name
from engine.cli.flags import given_settings
from engine.contract import EngineError

_TIMEOUT_SECONDS = 600
_MAX_ERROR_BYTES = 4096


class ServerError(EngineError):
    def __init__(self, status: int, message: str) -> None:
        advice = " Give --api-key, or set VLLM_API_KEY." if status == 401 else ""
        super().__init__(f"The server answered {status}: {message}{advice}")
        self.status = status


class Client:
    """It follows no redirect and uses no proxy, so the key goes only where the user said."""

    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            self._parts = parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise ConfigError(f"{url!r} is not a URL. Write it as http://127.0.0.1:8000.") from None
        self.url, self._root = url, parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if key := (api_key or "").strip():
            if not (key.isascii() and key.isprintable()):
                raise ConfigError("The API key has characters that no header can hold. Check it.")
            self._headers["Authorization"] = f"Bearer {key}"

    @classmethod
    def from_flags(cls, url: str, arguments: Namespace) -> "Client":
        if given := given_settings(arguments, Settings).keys() - {"model"}:
            flag = flag_name(min(given))
            raise ConfigError(f"{flag} has no effect on a running server. Drop it.")
        return cls(url, arguments.api_key or os.environ.get("VLLM_API_KEY"))

    def call(self, path: str, body: object = None) -> Any:
        with self._response(path, body) as response:
            return json.load(response)

    def stream(self, path: str, body: dict[str, Any]) -> Generator[dict[str, Any]]:
        """The events of a stream. Closing this disconnects, which ends the request."""
        with self._response(path, {**body, "stream": True}) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    if "error" in (event := json.loads(line[5:])):
                        raise EngineError(f"The server failed: {_message(line[5:])}")
                    yield event

    @contextmanager
    def _response(self, path: str, body: object) -> Iterator[HTTPResponse]:
        connect = HTTPSConnection if self._parts.scheme == "https" else HTTPConnection
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            with closing(connect(self._parts.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
                connection.request(method, self._root + path, content, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise ServerError(
                            response.status, _message(response.read(_MAX_ERROR_BYTES))
                        )
                    yield response
        except (OSError, HTTPException, json.JSONDecodeError, UnicodeError) as error:
            raise EngineError(f"Cannot use {self.url}: {error}. Is the server running?") from error


def _message(body: bytes) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(body)["error"]["message"])
    return body[:500].decode(errors="replace")
