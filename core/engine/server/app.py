"""The routes."""

import time
from collections.abc import Callable
from typing import TypeVar

import importlib_metadata
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse

from engine.server import tokens
from engine.server.access_log import AccessLog
from engine.server.bodies import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from engine.server.chat import ChatCompletion
from engine.server.completions import Completion
from engine.server.errors import handle_errors
from engine.server.gate import Gate
from engine.server.parsing import JsonRoute
from engine.server.responding import Answer, Generation
from engine.server.service import Service
from engine.server.settings import ServerSettings
from engine.server.state import ServerState
from engine.server.status import add_status_routes

_B = TypeVar("_B", bound=Body)


def create_app(settings: ServerSettings, state: ServerState) -> FastAPI:
    app = FastAPI(
        title="engine",
        version=importlib_metadata.version("core"),
        root_path=settings.root_path or "",
        # The pages that FastAPI would add load their scripts from other hosts.
        docs_url=None,
        redoc_url=None,
    )
    app.router.route_class = JsonRoute
    handle_errors(app)
    add_status_routes(app, state)
    _add_model_routes(app, state)

    # From the inside out. CORS is outside the gate, since a preflight carries no key.
    app.add_middleware(Gate, settings, state)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    if not settings.disable_uvicorn_access_log:
        app.add_middleware(AccessLog)
    return app


def _add_model_routes(app: FastAPI, state: ServerState) -> None:
    """Templates and tokenizing run in the pool, so that a long prompt holds up no other stream."""

    async def generate(kind: Callable[[Service, _B], Answer], body: _B, http: Request) -> Response:
        service, arrival = state.service, time.monotonic()
        service.model_name(body.model)
        http.scope["claim"].take_choices(body.choice_count())
        return Generation(service, body, await run_in_threadpool(kind, service, body), arrival)

    @app.post("/v1/completions")
    async def completions(body: CompletionBody, http: Request) -> Response:
        return await generate(Completion, body, http)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody, http: Request) -> Response:
        return await generate(ChatCompletion, body, http)

    @app.post("/tokenize")
    def tokenize(body: TokenizeBody) -> Response:
        return JSONResponse(tokens.tokenize(state.service, body))

    @app.post("/detokenize")
    def detokenize(body: DetokenizeBody) -> Response:
        return JSONResponse(tokens.detokenize(state.service, body))
