"""The envelope of completions and chat completions: a list of choices, with the usage."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

from engine.runtime.request import Delta, Request
from engine.server.api.completions.bodies import GenerationBody
from engine.server.errors import describe_error
from engine.server.service import Service
from engine.server.transport.responding import Event, Json

_B = TypeVar("_B", bound=GenerationBody)

_DONE = "[DONE]"


class ChoiceFormat(Protocol):
    """What differs between a completion and a chat completion."""

    id_prefix: str
    response_object: str
    chunk_object: str
    requests: list[Request]

    def choice(self, request: Request, output: Delta) -> Json:
        """An entry of `choices`, in a response that is not streamed."""

    def chunks(self, request: Request, update: Delta) -> Iterable[Json]:
        """Entries of `choices`, each for an event of its own."""

    def extras(self) -> Json:
        """More fields for the response body, or for a stream's first chunk."""


class ChoicesWriter:
    def __init__(
        self, make_format: Callable[[Service, _B], ChoiceFormat], service: Service, body: _B
    ) -> None:
        self._format = choice_format = make_format(service, body)
        self.requests, self._options = choice_format.requests, body.stream_options
        self.stream = self.incremental = body.stream
        self._common_fields = {
            "id": f"{choice_format.id_prefix}-{uuid.uuid4().hex}",
            "object": choice_format.chunk_object if body.stream else choice_format.response_object,
            "created": int(time.time()),
            "model": service.model_name(body.model),
        }
        self._prompt_tokens = sum(len(r.output.prompt_token_ids) for r in choice_format.requests)
        self._generated = 0
        self._extras = choice_format.extras() if body.stream else {}

    def response_body(self) -> Json:
        choices = (
            self._format.choice(request, choice.whole())
            for request in self.requests
            for choice in request.choices
        )
        return {
            **self._common_fields,
            "choices": choices,
            "usage": self._final_usage(),
            **self._format.extras(),
        }

    def opening(self) -> Iterator[Event]:
        yield from ()

    def events(self, request: Request, update: Delta) -> Iterator[Event]:
        self._generated += len(update.token_ids)
        for choice in self._format.chunks(request, update):
            chunk, self._extras = {**self._common_fields, "choices": [choice], **self._extras}, {}
            if self._options.continuous_usage_stats:
                chunk["usage"] = self._usage(self._generated)
            yield chunk

    def closing(self) -> Iterator[Event]:
        if self._options.include_usage:
            yield {**self._common_fields, "choices": [], "usage": self._final_usage()}
        yield _DONE

    def failure(self, error: Exception) -> Iterator[Event]:
        yield describe_error(error).for_openai()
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
