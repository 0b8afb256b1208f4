"""The step loop: schedule, run, hand out the results. It has a thread of its own."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from engine._errors import EngineDeadError
from engine.contract import EngineError
from engine.runtime.executors.executor import Executor, Pending
from engine.runtime.request import Choice, Listener, Request
from engine.scheduling.scheduler import Scheduler, Step
from engine.scheduling.sequence import Sequence

logger = logging.getLogger(__name__)

# How soon an idle engine notices that a worker has died.
_IDLE_SECONDS = 0.5


class _Open(NamedTuple):
    request: Request
    choice: Choice
    listener: Listener


class StepLoop:
    """`submit`, `abort` and `close` may be called from any thread. None waits for a step."""

    def __init__(self, scheduler: Scheduler, executor: Executor) -> None:
        self.scheduler = scheduler
        self.death: EngineDeadError | None = None
        self._executor = executor
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._accepting = threading.Lock()
        self._open: dict[Sequence, _Open] = {}
        self._in_flight: deque[tuple[Step, Pending]] = deque()
        self._thread = threading.Thread(target=self._run, name="engine-loop", daemon=True)
        self._thread.start()

    def submit(self, requests: Iterable[Request], listener: Listener) -> None:
        """Each request gets updates until all its choices have finished, or gets one error."""
        batch = list(requests)
        with self._accepting:
            if self.death is not None:
                raise EngineDeadError(str(self.death))
            self._commands.put(lambda: self._add(batch, listener))

    def abort(self, requests: Iterable[Request]) -> None:
        """Drop the requests and free their blocks. Finished ones are left alone."""
        batch = list(requests)
        self._commands.put(lambda: self._drop(batch))

    def close(self) -> None:
        self._die(EngineDeadError("The engine is closed. Start a new one."))
        self._commands.put(lambda: None)
        self._executor.close()
        if threading.current_thread() is not self._thread:
            self._thread.join(_IDLE_SECONDS * 10)

    def _run(self) -> None:
        try:
            while self.death is None:
                self._turn()
        except BaseException as error:
            if self.death is None:
                logger.error("%s", error, exc_info=not isinstance(error, EngineError))
            self._die(EngineDeadError(f"The engine has failed: {error}"))
        assert self.death is not None
        self._run_commands()
        for request, listener in {o.request: o.listener for o in self._open.values()}.items():
            listener(request, self.death)

    def _turn(self) -> None:
        self._run_commands()
        result_is_ready = self._in_flight and self._in_flight[0][1].done()
        if not result_is_ready and (step := self.scheduler.schedule()):
            self._in_flight.append((step, self._executor.step(step.batch, step.sampling)))
        elif self._in_flight:
            self._complete(*self._in_flight.popleft())
        else:
            self._executor.check_alive()
            with suppress(Empty):
                self._commands.get(timeout=_IDLE_SECONDS)()

    def _complete(self, step: Step, pending: Pending) -> None:
        result = pending.step_result()
        for progress in self.scheduler.update(step, result):
            request, choice, listener = self._open[progress.sequence]
            if (update := choice.advance(progress, result)) is not None:
                if update.finish_reason:
                    self._end(progress.sequence)
                listener(request, update)

    def _run_commands(self) -> None:
        while not self._commands.empty():
            self._commands.get()()

    def _add(self, requests: list[Request], listener: Listener) -> None:
        for request in requests:
            for choice in request.choices:
                self._open[choice.sequence] = _Open(request, choice, listener)
                self.scheduler.add(choice.sequence)

    def _drop(self, requests: list[Request]) -> None:
        for request in requests:
            for choice in request.choices:
                self._end(choice.sequence)

    def _end(self, sequence: Sequence) -> None:
        if self._open.pop(sequence, None):
            self.scheduler.finish(sequence)

    def _die(self, cause: EngineDeadError) -> None:
        with self._accepting:
            self.death = self.death or cause
