"""Sends the outcome of a generation, whole or as server-sent events."""

import asyncio
import logging
import time
import uuid
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import aclosing
from typing import Any, Protocol

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from engine.contract import EngineError
from engine.runtime.request import Delta, Request
from engine.server.bodies import Body
from engine.server.encoding import json_pieces, take
from engine.server.errors import error_body
from engine.server.service import Service

logger = logging.getLogger(__name__)

Json = dict[str, Any]

# Bytes encoded in one go: in the pool for a whole answer, and on the event loop for a stream.
_WHOLE_PART, _STREAM_PART = 1 << 20, 1 << 15


class Answer(Protocol):
    """What differs between a completion and a chat completion."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    requests: list[Request]

    def whole(self, request: Request, output: Delta) -> Json:
        """An entry of `choices`."""

    def chunks(self, request: Request, update: Delta) -> Iterable[Json]:
        """Entries of `choices`, each for an event of its own."""

    def extras(self) -> Json:
        """More fields for the whole response, or for a stream's first chunk."""


class Generation(Response):
    """Runs the answer's requests while it is sent, and aborts them if the client hangs up."""

    def __init__(self, service: Service, body: Body, answer: Answer, arrival: float) -> None:
        super().__init__()
        self._service, self._body, self._answer, self._arrival = service, body, answer, arrival
        self._head = {
            "id": f"{answer.id_prefix}-{uuid.uuid4().hex}",
            "object": answer.chunk_object if body.stream else answer.whole_object,
            "created": int(time.time()),
            "model": service.model_name(body.model),
        }
        self._prompt_tokens = sum(len(r.output.prompt_token_ids) for r in answer.requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._stream(send) if self._body.stream else self._whole(scope, receive, send)
        await _until_hang_up(work, receive)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        async for _ in self._service.updates(self._answer.requests, self._arrival, only_last=True):
            pass
        # In the pool, since tables of logprobs can take seconds to write.
        pieces = self._whole_json()
        part = await run_in_threadpool(take, pieces, _WHOLE_PART)
        if len(part) < _WHOLE_PART:
            await Response(part, media_type="application/json")(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
        while part:
            await _write(send, part)
            part = await run_in_threadpool(take, pieces, _WHOLE_PART)
        await _write(send, b"", more=False)

    def _whole_json(self) -> Iterator[str]:
        answer = self._answer
        choices = (
            answer.whole(request, choice.whole())
            for request in answer.requests
            for choice in request.choices
        )
        usage, extras = self._final_usage(), answer.extras()
        yield from json_pieces({**self._head, "choices": choices, "usage": usage, **extras})

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        for request in self._answer.requests:
            for choice in request.choices:
                choice.streamed = True
        options, generated, last = self._body.stream_options, 0, ""
        extras = self._answer.extras()

        def events(burst: list[tuple[Request, Delta]]) -> Iterator[str]:
            nonlocal extras, generated
            for request, update in burst:
                generated += len(update.token_ids)
                for choice in self._answer.chunks(request, update):
                    chunk, extras = {**self._head, "choices": [choice], **extras}, {}
                    if options.continuous_usage_stats:
                        chunk["usage"] = self._usage(generated)
                    yield from _event(chunk)

        updates = self._service.updates(self._answer.requests, self._arrival)
        try:
            async with aclosing(updates):
                async for burst in updates:
                    pieces = events(burst)
                    while part := take(pieces, _STREAM_PART):
                        await _write(send, part)
                        if len(part) >= _STREAM_PART:
                            await asyncio.sleep(0)
            if options.include_usage:
                last = "".join(_event({**self._head, "choices": [], "usage": self._final_usage()}))
        except Exception as error:  # The status is sent, so an event has to tell.
            if not isinstance(error, EngineError):
                logger.exception("A stream has failed.")
            last = "".join(_event(error_body(error)))
        await _write(send, f"{last}data: [DONE]\n\n".encode(), more=False)

    def _usage(self, generated: int) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
        }

    def _final_usage(self) -> Json:
        results = [request.output for request in self._answer.requests]
        generated = sum(len(output.token_ids) for result in results for output in result.outputs)
        cached = sum(result.num_cached_tokens for result in results)
        return {**self._usage(generated), "prompt_tokens_details": {"cached_tokens": cached}}


_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]
_JSON_HEADERS = [(b"content-type", b"application/json")]


def _event(data: Json) -> Iterator[str]:
    yield "data: "
    yield from json_pieces(data)
    yield "\n\n"


async def _write(send: Send, body: bytes, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": more})


async def _until_hang_up(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    # The body has been read, so the next message is that the connection is gone.
    working, hang_up = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, hang_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        hang_up.cancel()
        abandoned = working.cancel()
    if not abandoned:
        working.result()
