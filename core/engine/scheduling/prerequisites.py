"""What a sequence may need besides cache before it runs: its adapter, or its images encoded."""

from collections.abc import Callable
from typing import Protocol

from engine.contract import Batch
from engine.scheduling.budget import Chunk
from engine.scheduling.sequence import Sequence
from engine.scheduling.waiting import WaitingQueue

Wake = Callable[..., None]
"""From any thread, and with any arguments: asks for another call of `Scheduler.schedule`."""
Outcome = tuple[Sequence, BaseException | None]
"""A sequence whose wait is over, with the error if what it waited for has failed."""


class Prerequisite(Protocol):
    def must_wait(self, sequence: Sequence, start: int) -> bool:
        """Whether it has to wait before it runs from `start` on. If so, `poll` returns it."""

    def poll(self, wake: Wake) -> list[Outcome]:
        """Starts work, and returns the waits that have ended, oldest first."""

    def admit(self, sequence: Sequence) -> None: ...

    def add_to(self, batch: Batch, chunks: list[Chunk]) -> Batch: ...

    def release(self, sequence: Sequence) -> None:
        """It has finished, even while suspended, or was preempted. No step in flight has it."""


class Prerequisites:
    """A sequence that lacks one is suspended, so it delays no other and costs a step no time."""

    def __init__(self, *each: Prerequisite) -> None:
        self._each = each
        self._has_woken = False
        self.wake: Wake = lambda *_: None
        self.failures: list[tuple[Sequence, BaseException]] = []
        """These stay suspended. The scheduler's owner takes them from here, and finishes them."""

    def suspend_if_unmet(self, sequence: Sequence, start: int, waiting: WaitingQueue) -> bool:
        if not any(one.must_wait(sequence, start) for one in self._each):
            return False
        waiting.suspend(sequence)
        if not self._has_woken:  # The next poll starts the work.
            self._has_woken = True
            self.wake()
        return True

    def poll(self, waiting: WaitingQueue) -> None:
        self._has_woken = False
        outcomes = [outcome for one in self._each for outcome in one.poll(self.wake)]
        self.failures += [(sequence, error) for sequence, error in outcomes if error]
        if ready := [sequence for sequence, error in outcomes if not error]:
            waiting.resume(ready)

    def admit(self, sequence: Sequence) -> None:
        for one in self._each:
            one.admit(sequence)

    def add_to(self, batch: Batch, chunks: list[Chunk]) -> Batch:
        for one in self._each:
            batch = one.add_to(batch, chunks)
        return batch

    def release(self, sequence: Sequence) -> None:
        for one in self._each:
            one.release(sequence)
