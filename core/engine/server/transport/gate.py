"""The checks before any work on a request. Plain ASGI middleware, so streams have no overhead."""

import asyncio
import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.contract import EngineError
from engine.server.admission import Reservation, queue_is_full
from engine.server.errors import ApiError, error_response
from engine.server.settings import ServerSettings
from engine.server.state import ServerState

_QUEUED_ROUTES = (
    *("/completions", "/responses", "/messages"),
    *("/embeddings", "/rerank", "/score", "/classify"),
)
_PROBES = ("/health", "/ping", "/metrics")


def is_probe(scope: Scope) -> bool:
    path = scope["path"]
    return path in _PROBES or path.removeprefix(scope.get("root_path", "")) in _PROBES


class Gate:
    """Checks the key, that the engine is up, the body's size and the queue's length."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, state: ServerState) -> None:
        self._app, self._settings, self._state = app, settings, state
        self._keys = [
            _digest(key.encode(errors="surrogateescape")) for key in settings.api_key or ()
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Not uvicorn's setting, with which a path that has the prefix would get it twice.
        scope["root_path"] = self._settings.root_path or ""
        if is_probe(scope):
            return await self._app(scope, receive, send)
        scope["reservation"] = reservation = Reservation(self._state.load, self._settings)
        try:
            return await self._serve(scope, receive, send, reservation)
        finally:
            reservation.release()

    async def _serve(
        self, scope: Scope, receive: Receive, send: Send, reservation: Reservation
    ) -> None:
        headers = Headers(scope=scope)
        try:
            self._check_key(headers)
            self._state.check_serving()
            body = await self._read(headers, receive, reservation)
            if scope["method"] == "POST":
                self._check_open_requests()
            if scope["path"].endswith(_QUEUED_ROUTES):
                reservation.check_choices(1)  # The route reserves them, once it knows how many.
        except (ApiError, EngineError) as error:
            return await error_response(error, scope)(scope, receive, send)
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
        # Anthropic's clients send it as x-api-key, and some send a placeholder in the other header.
        tokens = token if scheme.lower() == "bearer" else None, headers.get("x-api-key")
        given = [_digest(token.encode("latin-1")) for token in tokens if token is not None]
        if not sum(hmac.compare_digest(digest, key) for digest in given for key in self._keys):
            raise ApiError(
                401,
                "The API key is missing or wrong. "
                "Send the header 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'.",
                {"WWW-Authenticate": "Bearer"},
            )

    async def _read(self, headers: Headers, receive: Receive, reservation: Reservation) -> bytes:
        limit, timeout = self._settings.max_body_bytes, self._settings.client_timeout
        declared, body = int(headers.get("content-length", 0)), bytearray()
        while max(declared, len(body)) <= limit:
            try:
                async with asyncio.timeout(timeout):
                    message = await receive()
            except TimeoutError:
                text = f"No more of the body came for {timeout:g} s. Send the request again."
                raise ApiError(408, text, {"Connection": "close"}) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            body += (part := message.get("body", b""))
            reservation.reserve_body_bytes(len(part))
            if not message.get("more_body") and len(body) <= limit:
                return bytes(body)
        raise ApiError(
            413, f"The body is over {limit:,} bytes. Send less, or raise --max-body-bytes."
        )

    def _check_open_requests(self) -> None:
        for limit, setting in (
            (self._settings.max_num_queued_reqs, "--max-num-queued-reqs"),
            # Some connections stay free, so that /health and this 429 can be sent.
            (self._state.max_connections * 7 // 8, "ulimit -n"),
        ):
            if self._state.open_requests >= limit:
                raise queue_is_full(f"{limit} requests", setting)


def _digest(key: bytes) -> bytes:
    # Digests are of one length, so comparing them does not give away the key's.
    return hashlib.sha256(key.strip()).digest()
