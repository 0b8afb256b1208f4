"""The engine, as the routes use it."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine._errors import RequestError
from engine._outputs import CompletionOutput
from engine.contract import EngineError
from engine.runtime.loop import StepLoop
from engine.runtime.request import Request, Update
from engine.server.errors import ApiError

if TYPE_CHECKING:
    from engine.runtime.intake import Intake


@dataclass(frozen=True)
class Service:
    intake: "Intake"
    loop: StepLoop
    model: str
    model_names: list[str]

    def model_name(self, asked: str | None) -> str:
        if asked and asked not in self.model_names:
            raise ApiError(
                404, f"The model {asked!r} does not exist here. Use {self.model_names[0]!r}."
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
        self, requests: Sequence[Request]
    ) -> AsyncGenerator[tuple[Request, CompletionOutput]]:
        """Each update as it comes. Closing this, or cancelling its reader, aborts the rest."""
        queue: asyncio.Queue[tuple[Request, Update]] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()

        def listener(request: Request, update: Update) -> None:
            if not event_loop.is_closed():
                event_loop.call_soon_threadsafe(queue.put_nowait, (request, update))

        unfinished = sum(len(request.choices) for request in requests)
        self.loop.submit(requests, listener)
        try:
            while unfinished:
                request, update = await queue.get()
                if isinstance(update, EngineError):
                    raise update
                unfinished -= update.finish_reason is not None
                yield request, update
        finally:
            if unfinished:
                self.loop.abort(requests)
