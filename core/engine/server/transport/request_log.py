"""Gives each HTTP request an id, and counts and logs it when it ends."""

import json
import logging
import re
import time
import uuid
from collections.abc import Iterator
from urllib.parse import quote

from fastapi import FastAPI
from starlette.routing import Match, Route
from starlette.types import Message, Receive, Scope, Send

from engine.server.outcome import Outcome, current_outcome
from engine.server.state import ServerState
from engine.server.transport.gate import is_probe

logger = logging.getLogger(__name__)

_CLIENT_CLOSED_REQUEST = 499
_ID_HEADER = b"x-request-id"
# Visible ASCII but for quotes and backslashes, so that it is one word in a header and in a log.
_SAFE_ID = re.compile(rb"[!#-&(-\[\]-~]{1,128}")
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_MAX_LOGGED_LENGTH = 200


class RequestLog:
    """It wraps the whole app, and so also sees the 500 that follows an unexpected exception."""

    def __init__(self, app: FastAPI, state: ServerState, *, write_lines: bool) -> None:
        self._app, self._state, self._write_lines = app, state, write_lines

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, request_id, outcome = time.monotonic(), _request_id(scope), Outcome()
        status, is_complete = _CLIENT_CLOSED_REQUEST, False

        async def send_and_note(message: Message) -> None:
            nonlocal status, is_complete
            if "status" in message:
                status, headers = message["status"], message.get("headers", ())
                message = {**message, "headers": [*headers, (_ID_HEADER, request_id)]}
            elif not message.get("more_body"):
                is_complete = True
            await send(message)

        token = current_outcome.set(outcome)
        try:
            await self._app(scope, receive, send_and_note)
        finally:
            current_outcome.reset(token)
            if not is_probe(scope):
                self._count(scope, status)
                if self._write_lines:
                    details = [f"id={request_id.decode()}", *_details(outcome, is_complete)]
                    _write_line(scope, status, time.monotonic() - start, details)

    def _count(self, scope: Scope, status: int) -> None:
        if service := self._state.loaded:
            method = scope["method"] if scope["method"] in _METHODS else "other"
            service.metrics.count_response(self._route(scope), method, status)

    def _route(self, scope: Scope) -> str:
        # Matched here, since a request that the gate refuses never reaches the router.
        for route in self._app.routes:
            if isinstance(route, Route) and route.matches(scope)[0] is not Match.NONE:
                return route.path_format
        return "none"


def _request_id(scope: Scope) -> bytes:
    given: bytes = next((value for name, value in scope["headers"] if name == _ID_HEADER), b"")
    return given if _SAFE_ID.fullmatch(given) else uuid.uuid4().hex.encode()


def _details(outcome: Outcome, is_complete: bool) -> Iterator[str]:
    if results := [request.output for request in outcome.requests]:
        generated = sum(len(output.token_ids) for result in results for output in result.outputs)
        yield f"prompt_tokens={sum(len(result.prompt_token_ids) for result in results)}"
        yield f"cached_tokens={sum(result.num_cached_tokens for result in results)}"
        yield f"generated_tokens={generated}"
    if outcome.error is not None:
        yield f"error={json.dumps(outcome.error[:_MAX_LOGGED_LENGTH])}"
    elif not is_complete:
        yield 'dropped="The connection closed before the response was complete."'


def _write_line(scope: Scope, status: int, seconds: float, details: list[str]) -> None:
    client, _ = scope.get("client") or ("-", 0)
    words = (client, scope["method"], scope["path"])
    request = " ".join(quote(word[:_MAX_LOGGED_LENGTH], safe="/:") for word in words)
    level = logging.WARNING if status >= 500 else logging.INFO
    logger.log(level, "%s %d %.3f s %s", request, status, seconds, " ".join(details))
