"""Error responses, in OpenAI's or Anthropic's shape as the route requires."""

from http import HTTPStatus
from typing import Any, NamedTuple

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Scope

from engine._errors import EngineDeadError, RequestError
from engine.contract import EngineError
from engine.server.outcome import note_error

ApiError = HTTPException

_MAX_MESSAGE_LENGTH = 2000
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class CodedError(HTTPException):
    """A 400 that Anthropic's clients know by its code, and recover from."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(400, message)
        self.code = code


class ErrorInfo(NamedTuple):
    status: int
    message: str
    param: str | None
    code: str | None

    def for_openai(self) -> dict[str, Any]:
        kind = HTTPStatus(self.status).phrase.replace(" ", "").removesuffix("Error") + "Error"
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.status}
        return {"error": error}

    def for_anthropic(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        kind, message = _ANTHROPIC_TYPES.get(self.status, usual), self.message
        if message.startswith("This model's maximum context length"):
            # Agents on this API shorten their history when they see these words.
            message = f"prompt is too long. {message}"
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": kind, "message": message, **details}}


def describe_error(error: Exception) -> ErrorInfo:
    """The status and message for the client. The message also goes to the access log."""
    param = None
    match error:
        case RequestValidationError():
            # For a union type, the error with the deepest path is the most specific.
            cause = max(error.errors()[:16], key=lambda found: len(found["loc"]))
            path = [str(part) for part in cause["loc"][1:]]
            param = path[0] if path else None
            status, message = 400, f"{'.'.join(path) or 'The body'}: {cause['msg']}"
            if isinstance(own := cause.get("ctx", {}).get("error"), RequestError):
                message = f"{'.'.join(path)}: {own}" if path else str(own)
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
    # A message may quote the request, at any length, and a lone surrogate cannot be sent.
    message = message[:_MAX_MESSAGE_LENGTH].encode(errors="backslashreplace").decode()
    note_error(message)
    return ErrorInfo(status, message, param, error.code if isinstance(error, CodedError) else None)


def error_response(error: Exception, scope: Scope) -> JSONResponse:
    failure, routes = describe_error(error), "/v1/messages"
    is_anthropic = scope["path"].startswith((routes, scope.get("root_path", "") + routes))
    body = failure.for_anthropic() if is_anthropic else failure.for_openai()
    return JSONResponse(body, failure.status, getattr(error, "headers", None))


def handle_errors(app: FastAPI) -> None:
    async def respond(http: Request, error: Exception) -> JSONResponse:
        return error_response(error, http.scope)

    async def no_route(*_: object) -> None:
        paths = app.openapi()["paths"]
        routes = ", ".join(f"{verb.upper()} {path}" for path in paths for verb in paths[path])
        raise ApiError(404, f"There is no such route. Check the base URL. The routes: {routes}.")

    app.router.default = no_route
    for kind in (EngineError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, respond)
