"""An engine inside a user's program: what `LLM` and `AsyncLLM` share."""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from engine._errors import EngineDeadError, RequestError
from engine._params import SamplingParams
from engine._prompts import Prompt
from engine._settings import Settings
from engine.runtime.start import start_engine

if TYPE_CHECKING:
    from engine.runtime.request import Request
    from engine.runtime.router import Loop

_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}


class EmbeddedEngine:
    """It closes when it is collected, or when the program ends."""

    def __init__(self, settings: Settings) -> None:
        engine = start_engine(settings)
        self.intake, self.loop, self._pid = engine.intake, engine.loop, os.getpid()
        self.replica_count = len(engine.replicas)
        self.close = weakref.finalize(self, _close, self.loop, self._pid)

    @cached_property
    def users_tokenizer(self) -> Any:
        # A call with `truncation` or `padding` leaves them switched on in the tokenizer.
        return copy.deepcopy(self.intake.tokenizer.pretrained)

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise EngineDeadError(
                "This LLM was made before the process forked, and its threads stayed in the "
                "parent. Use it there, or make one in each process, with the spawn start method."
            )

    def request(self, prompt: Prompt, params: SamplingParams, priority: int) -> Request:
        match prompt:
            case str(text):
                return self.intake.request(text, params, priority=priority)
            case {"prompt_token_ids": Iterable() as content} | {"prompt": str(content)} if (
                prompt.keys() <= _KEYS
            ):
                if not isinstance(salt := prompt.get("cache_salt"), str | None):
                    raise RequestError(f"cache_salt must be a string, not {type(salt).__name__}.")
                return self.intake.request(content, params, cache_salt=salt, priority=priority)
        raise RequestError('A prompt must be text, or {"prompt_token_ids": [...]}.')


def _close(loop: Loop, pid: int) -> None:
    # A forked child must leave the workers, and the files that they share, to its parent.
    if os.getpid() == pid:
        loop.close()
