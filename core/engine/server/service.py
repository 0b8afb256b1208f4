"""The engine, as the routes use it."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from engine._errors import RequestError
from engine.contract import EngineError
from engine.runtime.loop import StepLoop
from engine.runtime.request import Delta, Request, Update
from engine.server.errors import ApiError
from engine.server.metrics import Metrics, Recorder
from engine.server.relay import Relay

if TYPE_CHECKING:
    from engine.runtime.intake import Intake

# The most updates handled in one go, so that a reader who is catching up holds up no other.
_BURST = 256


@dataclass(frozen=True)
class Service:
    intake: "Intake"
    loop: StepLoop
    model: str
    model_names: list[str]
    metrics: Metrics
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    _relay: Relay = field(default_factory=Relay, init=False)

    def model_name(self, asked: str | None) -> str:
        if asked and asked not in self.model_names:
            raise ApiError(
                404, f"The model {asked[:200]!r} does not exist here. Use {self.model_names[0]!r}."
            )
        return asked or self.model_names[0]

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

        Closing this, or cancelling its reader, aborts the rest. The engine never waits for the
        reader: what is unread is at most the requests' own output.
        """
        unread: deque[tuple[Request, Update]] = deque()
        event_loop, has_unread = asyncio.get_running_loop(), asyncio.Event()
        recorder = Recorder(self.metrics, arrival)

        def listener(request: Request, update: Update) -> None:
            if isinstance(update, Delta):
                recorder.record(request, update)
                if only_last and not update.finish_reason:
                    return
            unread.append((request, update))
            self._relay.set(event_loop, has_unread)

        unfinished = sum(len(request.choices) for request in requests)
        self.loop.submit(requests, listener)
        try:
            while unfinished:
                await (asyncio.sleep(0) if unread else has_unread.wait())
                has_unread.clear()
                burst: list[tuple[Request, Delta]] = []
                while unread and len(burst) < _BURST:
                    request, update = unread.popleft()
                    if isinstance(update, EngineError):
                        yield burst
                        raise update
                    unfinished -= update.finish_reason is not None
                    burst.append((request, update))
                yield burst
        finally:
            if unfinished:
                self.loop.abort(requests)
