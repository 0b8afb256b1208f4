"""Several replicas behind the interface of one step loop."""

from collections.abc import Iterable
from typing import Protocol

from engine._errors import EngineDeadError
from engine.runtime.request import Listener, Request


class Loop(Protocol):
    """What runs requests: a `StepLoop`, or a `Router` over several."""

    step_timeout: float | None

    @property
    def death(self) -> EngineDeadError | None: ...

    def submit(self, requests: Iterable[Request], listener: Listener) -> None: ...

    def abort(self, requests: Iterable[Request]) -> None: ...

    def close(self) -> None: ...
