"""Runs a request and sends its response, as one JSON body or as server-sent events."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Coroutine, Iterator
from contextlib import aclosing
from typing import Any, Protocol

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from engine.contract import EngineError
from engine.runtime.request import Delta, Request
from engine.server.service import Service
from engine.server.transport.json_stream import json_pieces, next_chunk

logger = logging.getLogger(__name__)

Json = dict[str, Any]
Event = Json | str
"""A server-sent event's data. If it has a `type`, that is also the event's name."""

# Bytes encoded in one go: in the thread pool for a JSON body, and on the event loop for a stream.
_BODY_CHUNK_BYTES, _STREAM_CHUNK_BYTES = 1 << 20, 1 << 15


class Writer(Protocol):
    """What differs between the APIs: the shape of the body, or of the events."""

    requests: list[Request]
    stream: bool
    incremental: bool
    """Whether every update passes through `events`, as those of a stream must."""

    def response_body(self) -> Json:
        """The body, once the requests have finished."""

    def opening(self) -> Iterator[Event]: ...

    def events(self, request: Request, update: Delta) -> Iterator[Event]: ...

    def closing(self) -> Iterator[Event]: ...

    def failure(self, error: Exception) -> Iterator[Event]:
        """In place of `closing`. The status is already sent, so an event reports the error."""


class GenerationResponse(Response):
    """Runs the writer's requests while it is sent, and aborts them if the client disconnects."""

    def __init__(self, service: Service, writer: Writer, arrival: float) -> None:
        super().__init__()
        self._service, self._writer, self._arrival = service, writer, arrival

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for request in self._writer.requests:
            for choice in request.choices:
                choice.streamed = self._writer.incremental
        work = self._stream(send) if self._writer.stream else self._send_body(scope, receive, send)
        await _until_disconnect(work, receive)

    async def _send_body(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._updates()) as updates:
            async for burst in updates:
                for _ in self._events(burst) if self._writer.incremental else ():
                    pass
        # In the thread pool, since tables of logprobs can take seconds to write.
        pieces = self._body_pieces()
        chunk = await run_in_threadpool(next_chunk, pieces, _BODY_CHUNK_BYTES)
        if len(chunk) < _BODY_CHUNK_BYTES:
            await Response(chunk, media_type="application/json")(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
        while chunk:
            await _write(send, chunk)
            chunk = await run_in_threadpool(next_chunk, pieces, _BODY_CHUNK_BYTES)
        await _write(send, b"", more=False)

    def _body_pieces(self) -> Iterator[str]:
        yield from json_pieces(self._writer.response_body())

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
    while chunk := next_chunk(pieces, _STREAM_CHUNK_BYTES):
        await _write(send, chunk)
        if len(chunk) >= _STREAM_CHUNK_BYTES:
            await asyncio.sleep(0)


async def _write(send: Send, body: bytes, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": more})


async def _until_disconnect(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    # The body has been read, so the next message is that the connection is gone.
    working, disconnect = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, disconnect], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect.cancel()
        abandoned = working.cancel()
    if not abandoned:
        working.result()
