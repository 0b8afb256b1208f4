"""Reads a body as JSON, more strictly than FastAPI would."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from typing import Any

import numpy as np
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from pydantic_core import from_json

from engine.server.admission import SMALL_BODY_BYTES
from engine.server.errors import ApiError
from engine.server.settings import ServerSettings

# The parser holds the GIL, so a thread would not keep it from stalling all streams.
# Its time and memory grow with the number of values, and numbers are the cheapest by far.
# These are the limits at the default --max-body-bytes. They grow with it.
_MAX_VALUES, _MAX_CONTAINERS_AND_STRINGS = 3_000_000, 250_000


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        # Large bodies are parsed and tokenized one at a time, to bound their memory.
        large_body_lock = asyncio.Lock()

        async def handle_strictly(http: Request) -> Response:
            if http.method != "POST":
                return await handle(http)
            # A web page can post the other types to any address, with no CORS preflight.
            media_type = http.headers.get("content-type", "").partition(";")[0].strip().lower()
            if media_type != "application/json":
                raise ApiError(415, "Send JSON, with the header 'Content-Type: application/json'.")
            request = _JsonRequest(http.scope, http.receive)
            if len(body := await request.body()) <= SMALL_BODY_BYTES:
                return await handle(request)
            async with AsyncExitStack() as held_lock:
                await held_lock.enter_async_context(large_body_lock)
                http.scope["held_lock"] = held_lock
                await run_in_threadpool(_check_value_count, body, http.app.state.settings)
                return await handle(request)

        return handle_strictly


async def release_large_body_lock(http: Request) -> None:
    """Call it before a long wait, so that the next large body need not wait too."""
    if held_lock := http.scope.get("held_lock"):
        await held_lock.aclose()


def _check_value_count(body: bytes, settings: ServerSettings) -> None:
    scale = max(1, settings.max_body_bytes / ServerSettings.max_body_bytes)
    text = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quotes = text == ord('"')
    syntax = text[~np.logical_xor.accumulate(quotes)]
    arrays, objects, strings, commas = (np.count_nonzero(syntax == byte) for byte in b'[{",')
    for count, limit, kind in (
        (arrays + objects + strings, _MAX_CONTAINERS_AND_STRINGS, "arrays, objects and strings"),
        (commas, _MAX_VALUES, "values"),
    ):
        if count > (allowed := int(limit * scale)):
            fix = "Split the request, or raise --max-body-bytes."
            raise ApiError(413, f"The body has over {allowed:,} JSON {kind}. {fix}")


class _JsonRequest(Request):
    async def json(self) -> Any:
        # Unlike the standard parser, this one refuses deep nesting, lone surrogates and NaN, so
        # that no later code meets them.
        try:
            return from_json((await self.body()).removeprefix(BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON in UTF-8: {error}.") from error
