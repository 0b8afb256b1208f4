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

from engine.runtime.router import checked_replica
from engine.server.api import tokens
from engine.server.api.adapters import add_adapter_routes
from engine.server.api.completions.bodies import ChatBody, CompletionBody, GenerationBody
from engine.server.api.completions.chat import ChatCompletion
from engine.server.api.completions.choices import ChoicesWriter
from engine.server.api.completions.text import TextCompletion
from engine.server.api.messages.body import CountTokensBody, MessagesBody
from engine.server.api.messages.writer import MessageWriter
from engine.server.api.pooling import writers as pooling
from engine.server.api.pooling.bodies import (
    EmbeddingBody,
    InputBody,
    PoolingBody,
    RerankBody,
    ScoreBody,
)
from engine.server.api.responses.body import ResponsesBody
from engine.server.api.responses.writer import ResponseWriter
from engine.server.api.status import add_status_routes
from engine.server.api.tokens import DetokenizeBody, TokenizeBody
from engine.server.api.translating import TranslatedBody
from engine.server.errors import handle_errors
from engine.server.service import Service
from engine.server.settings import ServerSettings
from engine.server.state import ServerState
from engine.server.transport.gate import Gate
from engine.server.transport.json_route import JsonRoute, release_large_body_lock
from engine.server.transport.responding import GenerationResponse, Writer
from engine.text.images import has_images

_B = TypeVar("_B", bound=GenerationBody | TranslatedBody | PoolingBody)
_T = TypeVar("_T")

_REPLICA_HEADER = "X-data-parallel-rank"
# Of the thread pool's 40 threads, this many may wait for an image's download or processing.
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
    app.state.settings = settings
    handle_errors(app)
    add_status_routes(app, state)
    add_adapter_routes(app, state)
    _add_model_routes(app, state)

    # Innermost first. CORS is outside the gate, since a preflight carries no key.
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
    """Templates and tokenizing run in the thread pool, so that a long prompt blocks no stream."""
    image_threads = asyncio.Semaphore(_IMAGE_THREADS)

    async def in_thread_pool(work: Callable[[], _T], body: object, http: Request) -> _T:
        if isinstance(body, PoolingBody) or not has_images(body):
            return await run_in_threadpool(work)
        await release_large_body_lock(http)
        async with image_threads:
            return await run_in_threadpool(work)

    async def run_request(
        make_writer: Callable[[Service, _B], Writer], body: _B, http: Request
    ) -> Response:
        service, arrival = state.service, time.monotonic()
        service.check_model(body.model)
        if not isinstance(body, PoolingBody):
            service.intake.check_generates()
        replica = _pinned_replica(http, service.replica_count)
        http.scope["reservation"].reserve_choices(body.choice_count())
        writer = await in_thread_pool(partial(make_writer, service, body), body, http)
        for request in writer.requests:
            request.pinned_replica = replica
        return GenerationResponse(service, writer, arrival)

    @app.post("/v1/completions")
    async def completions(body: CompletionBody, http: Request) -> Response:
        return await run_request(partial(ChoicesWriter, TextCompletion), body, http)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody, http: Request) -> Response:
        return await run_request(partial(ChoicesWriter, ChatCompletion), body, http)

    @app.post("/v1/responses")
    async def responses(body: ResponsesBody, http: Request) -> Response:
        return await run_request(ResponseWriter, body, http)

    @app.post("/v1/messages")
    async def messages(body: MessagesBody, http: Request) -> Response:
        return await run_request(MessageWriter, body, http)

    @app.post("/v1/embeddings")
    async def embeddings(body: EmbeddingBody, http: Request) -> Response:
        return await run_request(pooling.embeddings, body, http)

    @app.post("/rerank")
    @app.post("/v1/rerank")
    @app.post("/v2/rerank")
    async def rerank(body: RerankBody, http: Request) -> Response:
        return await run_request(pooling.ranking, body, http)

    @app.post("/score")
    @app.post("/v1/score")
    async def score(body: ScoreBody, http: Request) -> Response:
        return await run_request(pooling.scores, body, http)

    @app.post("/classify")
    async def classify(body: InputBody, http: Request) -> Response:
        return await run_request(pooling.classes, body, http)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: CountTokensBody, http: Request) -> Response:
        return await in_thread_pool(
            lambda: JSONResponse(tokens.count(state.service, body)), body, http
        )

    @app.post("/tokenize")
    async def tokenize(body: TokenizeBody, http: Request) -> Response:
        return await in_thread_pool(
            lambda: JSONResponse(tokens.tokenize(state.service, body)), body, http
        )

    @app.post("/detokenize")
    def detokenize(body: DetokenizeBody) -> Response:
        return JSONResponse(tokens.detokenize(state.service, body))


def _pinned_replica(http: Request, count: int) -> int | None:
    # Release 1.0, which had one replica, ignored the header.
    return checked_replica(http.headers.get(_REPLICA_HEADER), count) if count > 1 else None
