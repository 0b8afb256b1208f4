"""The routes for health, metrics, load, version and the list of models."""

import time
from typing import TYPE_CHECKING

from fastapi import FastAPI, Response
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from engine.server.state import ServerState
from engine.server.transport.responding import Json

if TYPE_CHECKING:
    from engine.models.lora.adapter import Adapter


def add_status_routes(app: FastAPI, state: ServerState) -> None:
    started = int(time.time())

    @app.get("/health")
    async def health() -> Response:
        state.check_serving()
        return Response()

    # SageMaker's name for it. Its POST has no body, which the app's own routes insist on.
    for method in ("GET", "POST"):
        app.router.add_api_route("/ping", health, methods=[method], route_class_override=APIRoute)

    @app.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(state.service.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @app.get("/load")
    async def load() -> Json:
        return {"server_load": state.open_requests - 1}  # This one is open too.

    @app.get("/version")
    async def version() -> Json:
        return {"version": app.version}

    def card(name: str, adapter: "Adapter | None" = None) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "engine",
            "root": adapter.path if adapter else state.service.model,
            "parent": state.service.model_names[0] if adapter else None,
            "max_model_len": state.service.intake.max_model_len,
        }

    @app.get("/v1/models")
    async def models() -> Json:
        adapters = [card(item.name, item) for item in state.service.intake.adapters.all]
        return {"object": "list", "data": [*map(card, state.service.model_names), *adapters]}

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> Json:
        # `/v1/models/` is the list too.
        return card(model, state.service.adapter(model)) if model else await models()
