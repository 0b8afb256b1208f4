"""Every failure in the shape that OpenAI's clients read."""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from engine._errors import EngineDeadError, RequestError
from engine.contract import EngineError

ApiError = HTTPException

_LONGEST_MESSAGE = 2000


def error_body(error: Exception) -> dict[str, Any]:
    param = None
    match error:
        case RequestValidationError():
            # Of the types that a field may have, the one that fitted furthest says most.
            cause = max(error.errors()[:16], key=lambda found: len(found["loc"]))
            path = [str(part) for part in cause["loc"][1:]]
            param = path[0] if path else None
            status, message = 400, f"{'.'.join(path) or 'The body'}: {cause['msg']}"
        case HTTPException():
            status, message = error.status_code, error.detail
        case RequestError():
            status, message = 400, str(error)
        case EngineDeadError():
            status, message = 503, str(error)
        case EngineError():
            status, message = 500, str(error)
        case _:
            status, message = 500, "The server has failed on this request. See its log."
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    # A message may quote the request, at any length, and a lone surrogate cannot be sent.
    message = message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def error_response(error: Exception) -> JSONResponse:
    body = error_body(error)
    return JSONResponse(body, body["error"]["code"], getattr(error, "headers", None))


def handle_errors(app: FastAPI) -> None:
    async def respond(_: Request, error: Exception) -> JSONResponse:
        return error_response(error)

    for kind in (EngineError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, respond)
