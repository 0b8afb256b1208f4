"""What the routes record about an HTTP request for the access log."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from engine.runtime.request import Request


@dataclass
class Outcome:
    requests: Sequence[Request] = ()
    error: str | None = None


current_outcome: ContextVar[Outcome | None] = ContextVar("current_outcome", default=None)
"""`RequestLog` sets it, and the request's tasks and pool threads inherit it."""


def note_requests(requests: Sequence[Request]) -> None:
    if outcome := current_outcome.get():
        outcome.requests = requests


def note_error(message: str) -> None:
    if outcome := current_outcome.get():
        outcome.error = message
