"""The routes."""

import time

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

from engine.server.bodies import ChatBody, CompletionBody
from engine.server.chat import ChatCompletion
from engine.server.completions import Completion
from engine.server.errors import handle_errors
from engine.server.responding import Json, respond
from engine.server.service import Service


def create_app(service: Service) -> FastAPI:
    # The pages that FastAPI would add load their scripts from other hosts.
    app = FastAPI(title="engine", docs_url=None, redoc_url=None)
    handle_errors(app)
    started = int(time.time())

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=503 if service.loop.death else 200)

    @app.get("/v1/models")
    async def models() -> Json:
        card = {
            "object": "model",
            "created": started,
            "owned_by": "engine",
            "root": service.model,
            "max_model_len": service.intake.max_model_len,
        }
        return {"object": "list", "data": [{"id": name, **card} for name in service.model_names]}

    # Templates and tokenizing run in the pool, so that a long prompt holds up no other stream.

    @app.post("/v1/completions")
    async def completions(body: CompletionBody, http: Request) -> Response:
        return await respond(
            service, body, await run_in_threadpool(Completion, service, body), http
        )

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody, http: Request) -> Response:
        answer = await run_in_threadpool(ChatCompletion, service, body)
        return await respond(service, body, answer, http)

    return app
