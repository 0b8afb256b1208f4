"""The routes that load and unload LoRA adapters while the server runs."""

import logging
import os
from typing import Annotated

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from engine.server.errors import ApiError
from engine.server.state import ServerState

logger = logging.getLogger(__name__)

_ENV_VAR = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"

_Name = Annotated[str, Field(min_length=1, max_length=1024, pattern=r"^[^\x00-\x1f]*$")]


class UnloadBody(BaseModel):
    lora_name: _Name


class LoadBody(UnloadBody):
    lora_path: _Name
    load_inplace: bool | None = None


def add_adapter_routes(app: FastAPI, state: ServerState) -> None:
    """They run in the thread pool, since an adapter may have to be downloaded."""
    allowed = os.environ.get(_ENV_VAR, "").strip().lower() in ("1", "true")
    if allowed:
        logger.warning(
            "With %s, any client can replace adapters, and make this server read folders and "
            "download from the hub. Let only trusted ones connect.",
            _ENV_VAR,
        )

    def check_allowed() -> None:
        if not allowed:
            raise ApiError(
                404, f"Adapters cannot be changed at run time. Start the server with {_ENV_VAR}=1."
            )

    @app.post("/v1/load_lora_adapter")
    def load_lora_adapter(body: LoadBody) -> Response:
        check_allowed()
        service, name = state.service, body.lora_name
        if name in service.model_names:
            raise ApiError(400, f"{name!r} is the name of the base model. Use another lora_name.")
        service.intake.adapters.load(name, body.lora_path, replacing=bool(body.load_inplace))
        logger.info("Loaded the adapter %r from %r.", name, body.lora_path)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    @app.post("/v1/unload_lora_adapter")
    def unload_lora_adapter(body: UnloadBody) -> Response:
        check_allowed()
        name = body.lora_name
        if not state.service.intake.adapters.unload(name):
            raise ApiError(404, f"No adapter is named {name!r}. /v1/models lists them.")
        logger.info("Unloaded the adapter %r.", name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")
