"""Which LoRA adapter is in which of the workers' slots."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from engine.contract import Batch
from engine.scheduling.budget import Chunk
from engine.scheduling.prerequisites import Outcome, Wake
from engine.scheduling.sequence import Sequence

# An adapter waits this many steps for a slot before one is drained for it. Without the wait,
# requests that alternate between two adapters would run one at a time.
_MAX_WAIT_STEPS = 64


@dataclass(eq=False)
class _Slot:
    number: int
    digest: bytes = b""
    loading: Future[None] | None = None
    users: set[Sequence] = field(default_factory=set)
    loaded_for: Sequence | None = None
    last_used: int = 0

    @property
    def is_reserved(self) -> bool:
        """For the sequence that it was loaded for, unless that now waits for something else."""
        first = self.loaded_for
        return bool(self.loading or (first and not first.is_suspended))


class AdapterSlots:
    """A `Prerequisite`. A sequence holds its adapter's slot for as long as it holds blocks."""

    def __init__(
        self,
        count: int,
        load: Callable[[int, Any], Future[None]],
        max_wait_steps: int = _MAX_WAIT_STEPS,
    ) -> None:
        """`load` puts a prompt's adapter into a slot of every rank."""
        self._slots = [_Slot(number + 1) for number in range(count)]
        self._load, self._max_wait_steps = load, max_wait_steps
        self._slot_of: dict[bytes, _Slot] = {}
        self._suspended: dict[bytes, dict[Sequence, None]] = {}
        """The adapter that has waited longest comes first."""
        self._draining: _Slot | None = None
        self._clock = self._steps_waited = 0

    def must_wait(self, sequence: Sequence, start: int) -> bool:
        if (adapter := sequence.prompt.adapter) is None or self._is_usable(adapter.digest):
            return False
        self._suspended.setdefault(adapter.digest, {})[sequence] = None
        return True

    def poll(self, wake: Wake) -> list[Outcome]:
        outcomes = [outcome for slot in self._slots for outcome in self._end_load(slot)]
        self._draining = None
        if not self._start_loads(wake):
            self._steps_waited += 1
            if self._steps_waited > self._max_wait_steps:
                in_use = (slot for slot in self._slots if not slot.is_reserved)
                self._draining = min(in_use, key=lambda slot: len(slot.users), default=None)
        for digest in list(filter(self._is_usable, self._suspended)):
            outcomes += [(sequence, None) for sequence in self._suspended.pop(digest)]
        return outcomes

    def admit(self, sequence: Sequence) -> None:
        if slot := self._slot(sequence):
            slot.users.add(sequence)
            slot.loaded_for = None

    def add_to(self, batch: Batch, chunks: list[Chunk]) -> Batch:
        numbers = [slot.number if (slot := self._slot(c.sequence)) else 0 for c in chunks]
        return replace(batch, lora_slots=np.array(numbers, np.int32)) if any(numbers) else batch

    def release(self, sequence: Sequence) -> None:
        if (adapter := sequence.prompt.adapter) is None:
            return
        if sequence in (suspended := self._suspended.get(adapter.digest, {})):
            del suspended[sequence]
            if not suspended:
                del self._suspended[adapter.digest]
        if slot := self._slot(sequence):
            slot.users.discard(sequence)
            slot.last_used = self._clock = self._clock + 1
            if slot.loaded_for is sequence:
                slot.loaded_for = None

    def _slot(self, sequence: Sequence) -> _Slot | None:
        adapter = sequence.prompt.adapter
        return None if adapter is None else self._slot_of.get(adapter.digest)

    def _is_usable(self, digest: bytes) -> bool:
        slot = self._slot_of.get(digest)
        return slot is not None and not slot.loading and slot is not self._draining

    def _start_loads(self, wake: Wake) -> bool:
        """Returns whether every adapter that is waited for has a slot."""
        firsts = {
            d: next(iter(own)) for d, own in self._suspended.items() if d not in self._slot_of
        }
        for digest in sorted(firsts, key=lambda digest: firsts[digest].priority):
            free = (slot for slot in self._slots if not slot.users and not slot.is_reserved)
            if (slot := min(free, key=lambda slot: slot.last_used, default=None)) is None:
                return False
            self._slot_of.pop(slot.digest, None)
            self._slot_of[digest], slot.digest, slot.loaded_for = slot, digest, None
            slot.loading = self._load(slot.number, firsts[digest].prompt.adapter)
            slot.loading.add_done_callback(wake)
        return True

    def _end_load(self, slot: _Slot) -> list[Outcome]:
        if not (slot.loading and slot.loading.done()):
            return []
        error, suspended = slot.loading.exception(), self._suspended.pop(slot.digest, {})
        slot.loading, self._steps_waited = None, 0
        if error is None:
            slot.loaded_for = next(iter(suspended), None)
            if slot.loaded_for:  # It is resumed after this poll, but must reserve the slot now.
                slot.loaded_for.is_suspended = False
        else:  # Some ranks may have it, and the others a part of it.
            del self._slot_of[slot.digest]
            slot.digest, slot.last_used = b"", 0
        return [(sequence, error) for sequence in suspended]
