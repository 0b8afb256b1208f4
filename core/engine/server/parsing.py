"""Reads a body as JSON, more strictly than FastAPI would."""

from codecs import BOM_UTF8
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json

from engine.server.errors import ApiError


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_strictly(http: Request) -> Response:
            # A web page can post the other types to any address, without asking by CORS.
            media_type = http.headers.get("content-type", "").partition(";")[0].strip().lower()
            if http.method == "POST" and media_type != "application/json":
                raise ApiError(415, "Send JSON, with the header 'Content-Type: application/json'.")
            return await handle(_JsonRequest(http.scope, http.receive))

        return handle_strictly


class _JsonRequest(Request):
    async def json(self) -> Any:
        # Unlike the standard parser, this one refuses deep nesting, lone surrogates and NaN, so
        # that no later code meets them.
        try:
            return from_json((await self.body()).removeprefix(BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON in UTF-8: {error}.") from error
