"""Every failure in the shape that OpenAI's clients read."""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from engine._errors import RequestError
from engine.contract import EngineError

ApiError = HTTPException


def error_body(error: Exception) -> dict[str, Any]:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        status, message = 400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = 400 if isinstance(error, RequestError) else 503, str(error)
    kind = HTTPStatus(status).phrase.replace(" ", "") + "Error"
    # A message may quote the request, and a lone surrogate in it cannot be sent.
    message = message.encode(errors="backslashreplace").decode()
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def handle_errors(app: FastAPI) -> None:
    async def respond(_: Request, error: Exception) -> JSONResponse:
        body = error_body(error)
        return JSONResponse(body, body["error"]["code"], getattr(error, "headers", None))

    for kind in (EngineError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, respond)
