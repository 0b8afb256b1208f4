"""The routes."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import importlib_metadata
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse

from engine.server import tokens
from engine.server.adapters import add_adapter_routes
from engine.server.bodies import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from engine.server.chat import ChatCompletion
from engine.server.choices import ChoicesWriter
from engine.server.completions import TextCompletion
from engine.server.errors import ApiError, handle_errors
from engine.server.gate import Gate
from engine.server.messages.body import CountTokensBody, MessagesBody
from engine.server.messages.writer import MessageWriter
from engine.server.parsing import JsonRoute, end_turn
from engine.server.pooling import writers as pooling
from engine.server.pooling.bodies import (
    EmbeddingBody,
    InputBody,
    PoolingBody,
    RerankBody,
    ScoreBody,
)
from engine.server.responding import GenerationResponse, Writer
from engine.server.responses.body import ResponsesBody
from engine.server.responses.writer import ResponseWriter
from engine.server.service import Service
from engine.server.settings import ServerSettings
from engine.server.state import ServerState
from engine.server.status import add_status_routes
from engine.server.translating import TranslatedBody
from engine.text.images import has_images

_B = TypeVar("_B", bound=Body | TranslatedBody | PoolingBody)
_T = TypeVar("_T")

_REPLICA_HEADER = "X-data-parallel-rank"
# Of the pool's 40, so many may wait for an image's server or for the image process.
_IMAGE_THREADS = 8


def create_app(settings: ServerSettings, state: ServerState) -> FastAPI:
    app = FastAPI(
        title="engine",
        version=importlib_metadata.version("core"),
        openapi_url=None if settings.disable_fastapi_docs else "/openapi.json",
        # The pages that FastAPI would add load their scripts from other hosts.
        docs_url=None,
        redoc_url=None,
    )
    app.router.route_class = JsonRoute
    handle_errors(app)
    add_status_routes(app, state)
    add_adapter_routes(app, state)
    _add_model_routes(app, state)

    # From the inside out. CORS is outside the gate, since a preflight carries no key.
    app.add_middleware(Gate, settings, state)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    return app


def _add_model_routes(app: FastAPI, state: ServerState) -> None:
    """Templates and tokenizing run in the pool, so that a long prompt holds up no other stream."""
    image_threads = asyncio.Semaphore(_IMAGE_THREADS)

    async def in_pool(work: Callable[[], _T], body: object, http: Request) -> _T:
        if isinstance(body, PoolingBody) or not has_images(body):
            return await run_in_threadpool(work)
        await end_turn(http)
        async with image_threads:
            return await run_in_threadpool(work)

    async def generate(start: Callable[[Service, _B], Writer], body: _B, http: Request) -> Response:
        service, arrival = state.service, time.monotonic()
        service.model_name(body.model)
        if not isinstance(body, PoolingBody):
            service.intake.check_generates()
        replica = _pinned_replica(http, service.replica_count)
        http.scope["claim"].take_choices(body.choice_count())
        writer = await in_pool(partial(start, service, body), body, http)
        for request in writer.requests:
            request.pinned_replica = replica
        return GenerationResponse(service, writer, arrival)

    @app.post("/v1/completions")
    async def completions(body: CompletionBody, http: Request) -> Response:
        return await generate(partial(ChoicesWriter, TextCompletion), body, http)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody, http: Request) -> Response:
        return await generate(partial(ChoicesWriter, ChatCompletion), body, http)

    @app.post("/v1/responses")
    async def responses(body: ResponsesBody, http: Request) -> Response:
        return await generate(ResponseWriter, body, http)

    @app.post("/v1/messages")
    async def messages(body: MessagesBody, http: Request) -> Response:
        return await generate(MessageWriter, body, http)

    @app.post("/v1/embeddings")
    async def embeddings(body: EmbeddingBody, http: Request) -> Response:
        return await generate(pooling.embeddings, body, http)

    @app.post("/rerank")
    @app.post("/v1/rerank")
    @app.post("/v2/rerank")
    async def rerank(body: RerankBody, http: Request) -> Response:
        return await generate(pooling.ranking, body, http)

    @app.post("/score")
    @app.post("/v1/score")
    async def score(body: ScoreBody, http: Request) -> Response:
        return await generate(pooling.scores, body, http)

    @app.post("/classify")
    async def classify(body: InputBody, http: Request) -> Response:
        return await generate(pooling.classes, body, http)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: CountTokensBody, http: Request) -> Response:
        return await in_pool(lambda: JSONResponse(tokens.count(state.service, body)), body, http)

    @app.post("/tokenize")
    async def tokenize(body: TokenizeBody, http: Request) -> Response:
        return await in_pool(lambda: JSONResponse(tokens.tokenize(state.service, body)), body, http)

    @app.post("/detokenize")
    def detokenize(body: DetokenizeBody) -> Response:
        return JSONResponse(tokens.detokenize(state.service, body))


def _pinned_replica(http: Request, count: int) -> int | None:
    # 1.0, which had one replica, passed over any value.
    if count == 1 or (rank := http.headers.get(_REPLICA_HEADER)) is None:
        return None
    if rank not in map(str, range(count)):
        raise ApiError(400, f"{_REPLICA_HEADER} names no replica. Use from 0 to {count - 1}.")
    return int(rank)
