"""The envelope of completions and chat completions: a list of choices, with the usage."""

import time
import uuid
from collections.abc import Callable, Iterator
from typing import TypeVar

from engine.runtime.request import Delta, Request
from engine.server.bodies import Body
from engine.server.errors import explain
from engine.server.responding import ChoiceFormat, Event, Json
from engine.server.service import Service

_B = TypeVar("_B", bound=Body)

_DONE = "[DONE]"


class ChoicesWriter:
    def __init__(
        self, kind: Callable[[Service, _B], ChoiceFormat], service: Service, body: _B
    ) -> None:
        answer = kind(service, body)
        self.requests, self.stream, self.incremental = answer.requests, body.stream, body.stream
        self._answer, self._options = answer, body.stream_options
        self._head = {
            "id": f"{answer.id_prefix}-{uuid.uuid4().hex}",
            "object": answer.chunk_object if body.stream else answer.whole_object,
            "created": int(time.time()),
            "model": service.model_name(body.model),
        }
        self._prompt_tokens = sum(len(r.output.prompt_token_ids) for r in answer.requests)
        self._generated = 0
        self._extras = answer.extras() if body.stream else {}

    def whole(self) -> Json:
        answer = self._answer
        choices = (
            answer.whole(request, choice.whole())
            for request in self.requests
            for choice in request.choices
        )
        return {**self._head, "choices": choices, "usage": self._final_usage(), **answer.extras()}

    def opening(self) -> Iterator[Event]:
        yield from ()

    def events(self, request: Request, update: Delta) -> Iterator[Event]:
        self._generated += len(update.token_ids)
        for choice in self._answer.chunks(request, update):
            chunk, self._extras = {**self._head, "choices": [choice], **self._extras}, {}
            if self._options.continuous_usage_stats:
                chunk["usage"] = self._usage(self._generated)
            yield chunk

    def closing(self) -> Iterator[Event]:
        if self._options.include_usage:
            yield {**self._head, "choices": [], "usage": self._final_usage()}
        yield _DONE

    def failure(self, error: Exception) -> Iterator[Event]:
        yield explain(error).for_openai()
        yield _DONE

    def _usage(self, generated: int) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
        }

    def _final_usage(self) -> Json:
        results = [request.output for request in self.requests]
        generated = sum(len(output.token_ids) for result in results for output in result.outputs)
        cached = sum(result.num_cached_tokens for result in results)
        return {**self._usage(generated), "prompt_tokens_details": {"cached_tokens": cached}}
