"""The routes that tell of the server itself."""

import time

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import Scope

from engine.server.responding import Json
from engine.server.state import ServerState


def is_probe(scope: Scope) -> bool:
    root = scope.get("root_path", "")
    return scope["path"] in ("/health", "/metrics", f"{root}/health", f"{root}/metrics")


def add_status_routes(app: FastAPI, state: ServerState) -> None:
    started = int(time.time())

    @app.get("/health")
    async def health() -> Response:
        state.check_serving()
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(state.service.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @app.get("/version")
    async def version() -> Json:
        return {"version": app.version}

    @app.get("/v1/models")
    async def models() -> Json:
        service = state.service
        card = {
            "object": "model",
            "created": started,
            "owned_by": "engine",
            "root": service.model,
            "max_model_len": service.intake.max_model_len,
        }
        return {"object": "list", "data": [{"id": name, **card} for name in service.model_names]}
