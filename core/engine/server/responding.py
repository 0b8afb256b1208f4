"""Sends the outcome of a generation, whole or as server-sent events."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Coroutine, Iterable, Iterator
from contextlib import aclosing
from typing import Any, Protocol

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from engine.contract import EngineError
from engine.runtime.request import Delta, Request
from engine.server.encoding import json_pieces, take
from engine.server.service import Service

logger = logging.getLogger(__name__)

Json = dict[str, Any]
Event = Json | str
"""A server-sent event's data. If it has a `type`, that is also the event's name."""

# Bytes encoded in one go: in the pool for a whole answer, and on the event loop for a stream.
_WHOLE_PART, _STREAM_PART = 1 << 20, 1 << 15


class ChoiceFormat(Protocol):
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


class Writer(Protocol):
    """What differs between the APIs: the shape of the body, or of the events."""

    requests: list[Request]
    stream: bool
    incremental: bool
    """Whether every update passes through `events`, as those of a stream must."""

    def whole(self) -> Json:
        """The body, once the requests have finished."""

    def opening(self) -> Iterator[Event]: ...

    def events(self, request: Request, update: Delta) -> Iterator[Event]: ...

    def closing(self) -> Iterator[Event]: ...

    def failure(self, error: Exception) -> Iterator[Event]:
        """In place of `closing`. The status is sent by then, so an event has to tell."""


class GenerationResponse(Response):
    """Runs the writer's requests while it is sent, and aborts them if the client hangs up."""

    def __init__(self, service: Service, writer: Writer, arrival: float) -> None:
        super().__init__()
        self._service, self._writer, self._arrival = service, writer, arrival

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for request in self._writer.requests:
            for choice in request.choices:
                choice.streamed = self._writer.incremental
        work = self._stream(send) if self._writer.stream else self._whole(scope, receive, send)
        await _until_hang_up(work, receive)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._updates()) as updates:
            async for burst in updates:
                for _ in self._events(burst) if self._writer.incremental else ():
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
        yield from json_pieces(self._writer.whole())

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await _write_events(send, self._writer.opening())
            async with aclosing(self._updates()) as updates:
                async for burst in updates:
                    await _write_events(send, self._events(burst))
            last = "".join(_encoded(self._writer.closing()))
        except Exception as error:
            if not isinstance(error, EngineError):
                logger.exception("A stream has failed.")
            last = "".join(_encoded(self._writer.failure(error)))
        await _write(send, last.encode(), more=False)

    def _updates(self) -> AsyncGenerator[list[tuple[Request, Delta]]]:
        only_last = not self._writer.incremental
        return self._service.updates(self._writer.requests, self._arrival, only_last=only_last)

    def _events(self, burst: list[tuple[Request, Delta]]) -> Iterator[Event]:
        for request, update in burst:
            yield from self._writer.events(request, update)


_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]
_JSON_HEADERS = [(b"content-type", b"application/json")]


def _encoded(events: Iterator[Event]) -> Iterator[str]:
    for event in events:
        if isinstance(event, str):
            yield f"data: {event}\n\n"
        else:
            yield f"event: {event['type']}\ndata: " if "type" in event else "data: "
            yield from json_pieces(event)
            yield "\n\n"


async def _write_events(send: Send, events: Iterator[Event]) -> None:
    pieces = _encoded(events)
    while part := take(pieces, _STREAM_PART):
        await _write(send, part)
        if len(part) >= _STREAM_PART:
            await asyncio.sleep(0)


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
