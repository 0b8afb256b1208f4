"""What `engine chat` talks to: a model in this process, or a running server."""

import math
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from engine._errors import RequestError
from engine.cli.client import Client, ServerError
from engine.contract import EngineError
from engine.runtime.clients.blocking import updates
from engine.text.chat import Message, render_chat
from engine.text.output import NEW_MESSAGE

if TYPE_CHECKING:
    from engine.runtime.engine import Engine


class AnswerDelta(NamedTuple):
    text: str
    tokens: int
    """The number generated so far."""
    finish_reason: str | None
    reasoning: str = ""


class ChatTarget(Protocol):
    context: int | None
    """The most tokens of a prompt and its answer, if that is known."""

    def count(self, messages: Sequence[Message]) -> float:
        """The prompt's tokens, or infinity if the messages are refused."""

    def answer(self, messages: Sequence[Message]) -> Generator[AnswerDelta]:
        """Closing this ends the request."""


class LocalModel:
    def __init__(self, engine: "Engine", sampling: Mapping[str, Any]) -> None:
        engine.intake.check_generates()
        self._intake, self._loop = engine.intake, engine.loop
        self._params = engine.intake.params(usual_max_tokens=None, **sampling)
        self.context: int | None = engine.intake.max_model_len

    def count(self, messages: Sequence[Message]) -> float:
        try:
            tokenizer = self._intake.tokenizer
            return len(tokenizer.encode(render_chat(tokenizer, messages), False))
        except RequestError:
            return math.inf

    def answer(self, messages: Sequence[Message]) -> Generator[AnswerDelta]:
        text, tokens = render_chat(self._intake.tokenizer, messages), 0
        request = self._intake.request(
            text, self._params, add_special_tokens=False, form=NEW_MESSAGE
        )
        with closing(updates(self._loop, [request])) as stream:
            for _, update in stream:
                tokens += len(update.token_ids)
                yield AnswerDelta(update.text, tokens, update.finish_reason)


class RunningServer:
    def __init__(self, client: Client, model: str | None, sampling: Mapping[str, Any]) -> None:
        self._client, self._sampling = client, sampling
        match client.call("/v1/models"):
            case {"data": [{"id": _}, *_] as listed}:
                cards = {card["id"]: card for card in listed}
            case _:
                raise EngineError(f"{client.url} lists no models. Check that it has OpenAI's API.")
        self._model = model or next(iter(cards))
        if self._model not in cards:
            raise EngineError(f"{client.url} has no model {model!r}. Use {', '.join(cards)}.")
        self.context: int | None = cards[self._model].get("max_model_len")

    def count(self, messages: Sequence[Message]) -> float:
        body = {"model": self._model, "messages": messages}
        try:
            return int(self._client.call("/tokenize", body)["count"])
        except ServerError as error:
            if error.status == 404:  # A gateway may forward only /v1.
                return 0
            if error.status in (400, 413):
                return math.inf
            raise

    def answer(self, messages: Sequence[Message]) -> Generator[AnswerDelta]:
        body = {**self._sampling, "model": self._model, "messages": messages}
        if self.context and "max_tokens" in body:  # A server refuses more than fits the context.
            body["max_tokens"] = min(
                body["max_tokens"], max(1, self.context - self.count(messages))
            )
        body["stream_options"] = {"include_usage": True}
        tokens, finish_reason = 0, None
        with closing(self._client.stream("/v1/chat/completions", body)) as events:
            for event in events:
                (choice,) = event.get("choices") or [{}]
                delta = choice.get("delta") or {}
                text = delta.get("content") or ""
                reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
                finish_reason = choice.get("finish_reason") or finish_reason
                # Only the last event has the usage. Until then, count a token an event.
                usage = event.get("usage") or {}
                tokens = usage.get("completion_tokens", tokens + bool(text or reasoning))
                yield AnswerDelta(text, tokens, finish_reason, reasoning)
        if finish_reason is None:
            raise EngineError(f"The answer from {self._client.url} was cut short. Ask again.")
