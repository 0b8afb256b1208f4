"""The step loop: schedule, run, hand out the results. It has a thread of its own."""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from engine._errors import EngineDeadError
from engine.contract import EngineError, StepResult
from engine.runtime.executors.executor import Executor, Pending
from engine.runtime.request import Listener, OutputProcessor, Request, Update
from engine.runtime.result_checks import (
    check_agreed,
    check_finite,
    differing_rows,
    rows_not_finite,
)
from engine.scheduling.scheduler import ScheduledStep, Scheduler
from engine.scheduling.sequence import Sequence

logger = logging.getLogger(__name__)

# How soon a waiting loop notices that a worker has died, or that it was closed.
_IDLE_SECONDS = 0.5


class _Entry(NamedTuple):
    """An unfinished sequence's request, and whom to tell of its output."""

    request: Request
    choice: OutputProcessor
    listener: Listener


class StepLoop:
    """`submit`, `abort` and `close` may be called from any thread. None waits for a step."""

    def __init__(self, scheduler: Scheduler, executor: Executor) -> None:
        self.scheduler = scheduler
        self.death: EngineDeadError | None = None
        self.step_timeout: float | None = None
        """The seconds after which a worker that has not finished a step counts as hung."""
        self._executor = executor
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._accepting = threading.Lock()
        self._open: dict[Sequence, _Entry] = {}
        self._in_flight: deque[tuple[ScheduledStep, Pending]] = deque()
        self._undelivered: deque[tuple[_Entry, Update]] = deque()
        if scheduler.prerequisites:
            scheduler.prerequisites.wake = self._wake
        self._thread = threading.Thread(target=self._run, name="engine-loop", daemon=True)
        self._thread.start()

    def submit(self, requests: Iterable[Request], listener: Listener) -> None:
        """Each request gets updates until all its choices have finished, or gets one error.

        All that have the same listener count as one client, for fair scheduling.
        """
        batch = list(requests)
        with self._accepting:
            if self.death is not None:
                raise EngineDeadError(str(self.death))
            self._commands.put(lambda: self._add(batch, listener))

    def abort(self, requests: Iterable[Request]) -> None:
        """Drop the requests and free their blocks. Finished ones are left alone."""
        batch = list(requests)
        # Nobody reads a dead loop's commands, and beside other replicas it stays for long.
        if self.death is None:
            self._commands.put(lambda: self._drop(batch))

    def close(self) -> None:
        self._die(EngineDeadError("The engine is closed. Start a new one."))
        self._wake()
        self._executor.close()
        if threading.current_thread() is not self._thread:
            self._thread.join(_IDLE_SECONDS * 10)

    def _wake(self, *_: object) -> None:
        self._commands.put(lambda: None)

    def _run(self) -> None:
        failed = False
        try:
            while self.death is None:
                self._run_once()
        except BaseException as error:
            if failed := self.death is None:
                logger.error("%s", error, exc_info=not isinstance(error, EngineError))
            self._die(_dead_error(error))
        assert self.death is not None
        # From here on the scheduler is left alone, since it may be what has failed.
        self._run_commands()
        for entry in {entry.request: entry for entry in self._open.values()}.values():
            self._undelivered.append((entry, self.death))
        self._deliver()
        if failed:
            self._executor.end_ranks()  # Survivors would hold their devices until `close`.

    def _run_once(self) -> None:
        self._run_commands()
        result_is_ready = self._in_flight and self._in_flight[0][1].done()
        step = None if result_is_ready else self.scheduler.schedule()
        if step:
            self._launch(step)
        if prerequisites := self.scheduler.prerequisites:
            while prerequisites.failures:
                sequence, error = prerequisites.failures.pop()
                if entry := self._open.get(sequence):
                    self._undelivered.append((entry, self._fail(entry.request, error)))
        # Only now, so that callers do their work while the worker does its own.
        self._deliver()
        if step:
            return
        if self._in_flight:
            step, pending = self._in_flight.popleft()
            self._complete(step, self._wait_for(pending))
            self._sample_late()
        else:
            self._executor.check_alive()
            with suppress(Empty):
                self._commands.get(timeout=_IDLE_SECONDS)()

    def _launch(self, step: ScheduledStep) -> None:
        if step.sampling is None:
            self._in_flight.append((step, self._executor.forward(step.batch)))
        else:
            self._in_flight.append((step, self._executor.step(step.batch, step.sampling)))

    def _sample_late(self) -> None:
        """Finish a step whose forward pass ran ahead of the tokens that have just come."""
        if self._in_flight and self._in_flight[0][0].sampling is None:
            step, forward = self._in_flight[0]
            sampling = self.scheduler.late_sampling(step)
            self._in_flight[0] = step, self._executor.sample(sampling, forward)

    def _wait_for(self, pending: Pending) -> list[StepResult]:
        # Counting waits, and not reading a clock, leaves out time that this process was suspended.
        for waits in itertools.count(1):
            try:
                return pending.results(_IDLE_SECONDS)
            except TimeoutError:
                if pending.done():  # Just now, or with a TimeoutError of the worker's own.
                    return pending.results()
            if self.death or (self.step_timeout and waits * _IDLE_SECONDS >= self.step_timeout):
                break
        raise self.death or EngineDeadError(
            f"The worker has not finished a step in {self.step_timeout:g} s. If it is only slow, "
            "raise --step-timeout or lower --max-num-batched-tokens."
        )

    def _complete(self, step: ScheduledStep, results: list[StepResult]) -> None:
        result = results[0]
        bad_rows, mismatched_rows = rows_not_finite(result), differing_rows(results)
        for progress in self.scheduler.update(step, result):
            if (entry := self._open.get(progress.sequence)) is None:
                continue  # Another choice of its request has just failed.
            try:
                if bad_rows:
                    check_finite(progress, bad_rows)
                if mismatched_rows:
                    check_agreed(progress, mismatched_rows)
                update = entry.choice.advance(progress, result)
            except Exception as error:
                self._undelivered.append((entry, self._fail(entry.request, error)))
                continue
            if update is not None:
                if update.finish_reason:
                    self._end(progress.sequence)
                self._undelivered.append((entry, update))

    def _deliver(self) -> None:
        failed: set[Request] = set()
        while self._undelivered:
            (request, _, listener), update = self._undelivered.popleft()
            if request in failed:
                continue
            try:
                listener(request, update)
            except Exception as error:
                failed.add(request)
                failure = self._fail(request, error)
                with suppress(Exception):
                    listener(request, failure)

    def _fail(self, request: Request, error: BaseException) -> EngineError:
        """End one request. Returns what to tell its listener."""
        self._drop([request])
        if isinstance(error, EngineError):
            return error
        logger.error("A request has failed.", exc_info=error)
        return EngineError(f"The request has failed with {type(error).__name__}. See the log.")

    def _run_commands(self) -> None:
        while not self._commands.empty():
            self._commands.get()()

    def _add(self, requests: list[Request], listener: Listener) -> None:
        # All are opened first, so that each is told if the scheduler fails on one.
        added = {
            choice.sequence: _Entry(request, choice, listener)
            for request in requests
            for choice in request.choices
        }
        self._open.update(added)
        if self.death is None:
            for sequence in added:
                sequence.client = listener
                self.scheduler.add(sequence)

    def _drop(self, requests: list[Request]) -> None:
        for request in requests:
            for choice in request.choices:
                self._end(choice.sequence)

    def _end(self, sequence: Sequence) -> None:
        if sequence in self._open and self.death is None:
            self.scheduler.finish(sequence)
        self._open.pop(sequence, None)

    def _die(self, cause: EngineDeadError) -> None:
        with self._accepting:
            self.death = self.death or cause


def _dead_error(error: BaseException) -> EngineDeadError:
    """Clients read this, so paths and source lines stay in the log."""
    if isinstance(error, EngineError):
        cause = str(error).partition("\n")[0]
        return EngineDeadError(f"The engine has failed: {cause}")
    death = EngineDeadError(f"The engine has failed with {type(error).__name__}. See the log.")
    death.__cause__ = error
    return death
