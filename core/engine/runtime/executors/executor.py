"""Drives all ranks as one worker."""

import itertools
import threading
from collections.abc import Sequence
from concurrent.futures import Future, as_completed, wait
from contextlib import ExitStack
from typing import Any, Protocol

from engine.contract import Batch, EngineError, Sampling

_CAUSE_SECONDS = 1


class RankHandle(Protocol):
    """A `Rank`, wherever it runs."""

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Queue a call and return at once. If the method returns a future, this one follows it."""

    def check_alive(self) -> None:
        """Raise `EngineDeadError` if the rank is gone."""

    def close(self) -> None: ...


class Pending:
    """One call to every rank."""

    def __init__(self, futures: list[Future[Any]], after: "Pending | None" = None) -> None:
        """`after` is an earlier call, whose failure is this one's too."""
        self._futures, self._after = futures, after

    def done(self) -> bool:
        return all(future.done() for future in self._futures)

    def results(self, timeout: float | None = None) -> list[Any]:
        """Raises `TimeoutError` after that many seconds, and may then be called again."""
        if self._after is not None:
            self._after.results(timeout)
        if len(self._futures) == 1:  # The wait below would cost each step some 20 microseconds.
            return [self._futures[0].result(timeout)]
        # The first failure ends the wait: the other ranks may be waiting for that one forever.
        for future in as_completed(self._futures, timeout):
            if (error := future.exception()) is not None:
                raise self._cause(error)
        return [future.result() for future in self._futures]

    def _cause(self, first: BaseException) -> BaseException:
        """When a rank dies, the others' broken connections may be heard of before its death."""
        if not isinstance(first, EngineError):
            for future in wait(self._futures, _CAUSE_SECONDS).done:
                if isinstance(error := future.exception(), EngineError):
                    return error
        return first


class Executor:
    def __init__(self, ranks: Sequence[RankHandle], cleanup: ExitStack | None = None) -> None:
        """`cleanup` holds what the ranks share, and is closed after them."""
        self._ranks = ranks
        self._cleanup = cleanup or ExitStack()
        self._ending = threading.RLock()
        self._ended = False

    def step(self, batch: Batch, sampling: Sampling) -> Pending:
        """Its results are each rank's `StepResult`."""
        return Pending([rank.call("step", batch, sampling) for rank in self._ranks])

    def forward(self, batch: Batch) -> Pending:
        """The first half of a step. The next call must be `sample`."""
        return Pending([rank.call("forward", batch) for rank in self._ranks])

    def sample(self, sampling: Sampling, forward: Pending) -> Pending:
        return Pending([rank.call("sample", sampling) for rank in self._ranks], after=forward)

    def pool(self, batch: Batch) -> Pending:
        """A step of a pooling model. The first rank's result has a row for each sequence."""
        return Pending([rank.call("pool", batch) for rank in self._ranks])

    def load_lora(self, slot: int, adapter: object) -> Future[None]:
        """It ends when every rank has replied, with the first rank's error if any has one."""
        calls = [rank.call("load_lora", slot, adapter) for rank in self._ranks]
        loaded: Future[None] = Future()
        replies = itertools.count(1)

        def count(_: object) -> None:
            if next(replies) == len(calls):
                error = next(filter(None, (call.exception() for call in calls)), None)
                if error:
                    loaded.set_exception(error)
                else:
                    loaded.set_result(None)

        for call in calls:
            call.add_done_callback(count)
        return loaded

    def check_alive(self) -> None:
        for rank in self._ranks:
            rank.check_alive()

    def end_ranks(self) -> None:
        """From any thread. A second caller waits for the first."""
        with self._ending:
            if not self._ended:
                self._ended = True
                for rank in self._ranks:
                    rank.close()

    def close(self) -> None:
        with self._cleanup:
            self.end_ranks()
