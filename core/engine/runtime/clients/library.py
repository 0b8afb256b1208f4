"""An engine inside a user's program: what `LLM` and `AsyncLLM` share."""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from engine._errors import EngineDeadError, RequestError
from engine._lora_request import LoRARequest
from engine._params import SamplingParams
from engine._prompts import Prompt, content_and_salt
from engine._settings import Settings
from engine.runtime.start import start_engine

if TYPE_CHECKING:
    from engine.runtime.request import Request
    from engine.runtime.router import Loop
    from engine.scheduling.prompt import Adapter


class LibraryEngine:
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

    def adapter(self, lora_request: LoRARequest | None) -> Adapter | None:
        if lora_request is None:
            return None
        if not isinstance(lora_request, LoRARequest):
            kind = type(lora_request).__name__
            raise RequestError(f"lora_request must be a LoRARequest, not {kind}.")
        return self.intake.adapters.at(lora_request.lora_name, os.fspath(lora_request.lora_path))

    def adapters(self, lora_requests: Iterable[LoRARequest | None]) -> list[Adapter | None]:
        """Each one's files are looked at once."""
        listed = list(lora_requests)
        distinct = {id(request): request for request in listed}
        found = {key: self.adapter(request) for key, request in distinct.items()}
        return [found[id(request)] for request in listed]

    def request(
        self, prompt: Prompt, params: SamplingParams, priority: int, adapter: Adapter | None
    ) -> Request:
        from engine.runtime.images.inputs import images_of  # Once the runtime is loaded.

        content, salt = content_and_salt(prompt, also={"multi_modal_data"})
        images = [] if isinstance(prompt, str) else images_of(prompt.get("multi_modal_data"))
        return self.intake.request(
            content, params, cache_salt=salt, priority=priority, adapter=adapter, images=images
        )


def _close(loop: Loop, pid: int) -> None:
    # A forked child must leave the workers, and the files that they share, to its parent.
    if os.getpid() == pid:
        loop.close()
