"""What a request passes before any work is done for it. Plain ASGI, so a stream pays nothing."""

import asyncio
import hashlib
import hmac
import logging
import time
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.contract import EngineError
from engine.server.errors import ApiError, error_response
from engine.server.settings import ServerSettings
from engine.server.state import ServerState

logger = logging.getLogger(__name__)

_HUNG_UP = 499


def _is_probe(scope: Scope) -> bool:
    root = scope.get("root_path", "")
    return scope["path"] in ("/health", "/metrics", f"{root}/health", f"{root}/metrics")


class Gate:
    """Checks the key, that the engine is up, the body's size and the queue's length."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, state: ServerState) -> None:
        self._app, self._settings, self._state = app, settings, state
        self._keys = [
            _digest(key.encode(errors="surrogateescape")) for key in settings.api_key or ()
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if _is_probe(scope):
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            self._check_key(headers)
            self._state.check_serving()
            body = await self._read(headers, receive)
            if scope["path"].endswith("/completions"):
                self._check_queue()
        except (ApiError, EngineError) as error:
            return await error_response(error)(scope, receive, send)
        except ClientDisconnect:
            return None

        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        self._state.open_requests += 1
        try:
            return await self._app(scope, receive_again, send)
        finally:
            self._state.open_requests -= 1

    def _check_key(self, headers: Headers) -> None:
        if not self._keys:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = _digest(token.encode("latin-1"))
        matches = sum(hmac.compare_digest(given, key) for key in self._keys)
        if scheme.lower() != "bearer" or not matches:
            raise ApiError(
                401,
                "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY'.",
                {"WWW-Authenticate": "Bearer"},
            )

    async def _read(self, headers: Headers, receive: Receive) -> bytes:
        limit, patience = self._settings.max_body_bytes, self._settings.client_timeout
        declared, body = int(headers.get("content-length", 0)), bytearray()
        while max(declared, len(body)) <= limit:
            try:
                async with asyncio.timeout(patience):
                    message = await receive()
            except TimeoutError:
                text = f"No more of the body came for {patience:g} s. Send the request again."
                raise ApiError(408, text, {"Connection": "close"}) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= limit:
                return bytes(body)
        raise ApiError(
            413, f"The body is over {limit:,} bytes. Send less, or raise --max-body-bytes."
        )

    def _check_queue(self) -> None:
        # One request may hold many sequences, and one that is being tokenized holds none yet.
        queued = max(self._state.open_requests, self._state.service.loop.open_sequences)
        if queued >= (limit := self._settings.max_num_queued_reqs):
            raise ApiError(
                429,
                f"The queue is full, at {limit} requests. Try again shortly, or raise "
                "--max-num-queued-reqs.",
                {"Retry-After": "1"},
            )


def _digest(key: bytes) -> bytes:
    # Digests are of one length, so comparing them does not give away the key's.
    return hashlib.sha256(key.strip()).digest()


class AccessLog:
    """A line for each request when it ends, with nothing of its query, headers or body."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if _is_probe(scope):
            return await self._app(scope, receive, send)
        start, status = time.monotonic(), _HUNG_UP

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self._app(scope, receive, send_and_note)
        except Exception:
            status = 500
            raise
        finally:
            client, _ = scope.get("client") or ("-", 0)
            words = (client, scope["method"], scope["path"][:200])
            line = " ".join(quote(word, safe="/:") for word in words)
            logger.info("%s %d %.3f s", line, status, time.monotonic() - start)
