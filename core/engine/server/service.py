"""The engine, as the routes use it."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine._errors import ConfigError, RequestError
from engine.contract import EngineError
from engine.runtime.clients.streaming import UpdateStream
from engine.runtime.request import Delta, Request
from engine.runtime.router import Loop
from engine.server.errors import ApiError
from engine.server.metrics import Metrics, Recorder
from engine.server.outcome import note_requests

if TYPE_CHECKING:
    from engine.models.lora.adapter import Adapter
    from engine.runtime.intake import Intake


@dataclass(frozen=True)
class Service:
    intake: "Intake"
    loop: Loop
    model: str
    model_names: list[str]
    metrics: Metrics
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    replica_count: int = 1

    def __post_init__(self) -> None:
        if name := next(filter(self.intake.adapters.named, self.model_names), None):
            raise ConfigError(f"--lora-modules has {name!r}, which names the model too. Rename it.")

    def model_name(self, asked: str | None) -> str:
        return asked or self.model_names[0]

    def check_model(self, asked: str | None) -> None:
        """Raises a 404 unless a request's `model` names the model or an adapter."""
        if asked and asked not in self.model_names and not self.intake.adapters.named(asked):
            raise self._unknown_model(asked)

    def adapter(self, asked: str | None) -> "Adapter | None":
        """The adapter that a request's `model` names, or None for the model itself."""
        if not asked or asked in self.model_names:
            return None
        if (adapter := self.intake.adapters.named(asked)) is None:
            raise self._unknown_model(asked)
        return adapter

    def _unknown_model(self, asked: str) -> ApiError:
        return ApiError(
            404, f"The model {asked[:200]!r} does not exist here. Use {self.model_names[0]!r}."
        )

    def check_fits(self, request: Request, max_tokens: int | None) -> None:
        """Over HTTP, asking for more than the context holds is an error, as with OpenAI."""
        prompt_len, limit = len(request.output.prompt_token_ids), self.intake.max_model_len
        if max_tokens is not None and prompt_len + max_tokens > limit:
            raise RequestError(
                f"This model's maximum context length is {limit} tokens, but the prompt has "
                f"{prompt_len} and max_tokens is {max_tokens}. Shorten the prompt, or lower "
                f"max_tokens to {limit - prompt_len}."
            )

    async def updates(
        self, requests: Sequence[Request], arrival: float, *, only_last: bool = False
    ) -> AsyncGenerator[list[tuple[Request, Delta]]]:
        """The updates that have come since the reader last asked; or only each choice's last.

        Closing this, or cancelling its reader, aborts the rest.
        """
        note_requests(requests)
        stream, recorder = UpdateStream(self.loop), Recorder(self.metrics, arrival)
        stream.submit(requests, only_last=only_last, observe=recorder.record)
        failed = False
        try:
            while stream.unfinished:
                yield await stream.read()
        except EngineError:
            failed = True
            raise
        finally:
            if stream.unfinished:
                stream.close()
                recorder.record_unfinished(requests, failed=failed)
