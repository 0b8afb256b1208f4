"""Sends the outcome of a generation, whole or as server-sent events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing
from typing import Any, Protocol

import fastapi
from fastapi.responses import JSONResponse, Response, StreamingResponse

from engine._outputs import CompletionOutput
from engine.contract import EngineError
from engine.runtime.request import Request
from engine.server.bodies import Body
from engine.server.errors import error_body
from engine.server.service import Service

Json = dict[str, Any]


class Answer(Protocol):
    """What differs between a completion and a chat completion."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    requests: list[Request]

    def whole(self, request: Request, output: CompletionOutput) -> Json:
        """An entry of `choices`."""

    def chunks(self, request: Request, update: CompletionOutput) -> Iterable[Json]:
        """Entries of `choices`, each for an event of its own."""


async def respond(service: Service, body: Body, answer: Answer, http: fastapi.Request) -> Response:
    head = {
        "id": f"{answer.id_prefix}-{uuid.uuid4().hex}",
        "object": answer.chunk_object if body.stream else answer.whole_object,
        "created": int(time.time()),
        "model": service.model_name(body.model),
    }
    if body.stream:
        return StreamingResponse(
            _events(service, body, answer, head), media_type="text/event-stream"
        )

    run, hang_up = asyncio.create_task(_run(service, answer)), asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([run, hang_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        hang_up.cancel()
        abandoned = run.cancel()
    if abandoned:
        return Response(status_code=499)
    run.result()
    choices = [
        answer.whole(request, output)
        for request in answer.requests
        for output in request.output.outputs
    ]
    return JSONResponse({**head, "choices": choices, "usage": _usage(answer.requests)})


async def _run(service: Service, answer: Answer) -> None:
    async for _ in service.updates(answer.requests):
        pass


async def _events(service: Service, body: Body, answer: Answer, head: Json) -> AsyncIterator[str]:
    try:
        async with aclosing(service.updates(answer.requests)) as updates:
            async for request, update in updates:
                for choice in answer.chunks(request, update):
                    yield _event({**head, "choices": [choice]})
        if body.stream_options.include_usage:
            yield _event({**head, "choices": [], "usage": _usage(answer.requests)})
    except EngineError as error:
        yield _event(error_body(error))
    yield "data: [DONE]\n\n"


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def _usage(requests: list[Request]) -> Json:
    results = [request.output for request in requests]
    prompt = sum(len(result.prompt_token_ids) for result in results)
    completion = sum(len(output.token_ids) for result in results for output in result.outputs)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(r.num_cached_tokens for r in results)},
    }
