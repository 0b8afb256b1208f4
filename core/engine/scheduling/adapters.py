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

# An adapter waits so many steps for a slot before one is drained for it. With no patience, requests
# that alternate between two adapters would run one at a time.
_PATIENCE = 64


@dataclass(eq=False)
class _Slot:
    number: int
    digest: bytes = b""
    loading: Future[None] | None = None
    holders: set[Sequence] = field(default_factory=set)
    loaded_for: Sequence | None = None
    last_used: int = 0

    @property
    def is_promised(self) -> bool:
        """To a sequence whose turn is yet to come. One that is parked again may wait for long."""
        first = self.loaded_for
        return bool(self.loading or (first and not first.is_parked))


class AdapterSlots:
    """A `Prerequisite`. A sequence holds its adapter's slot for as long as it holds blocks."""

    def __init__(
        self, count: int, load: Callable[[int, Any], Future[None]], patience: int = _PATIENCE
    ) -> None:
        """`load` puts a prompt's adapter into a slot of every rank."""
        self._slots = [_Slot(number + 1) for number in range(count)]
        self._load, self._patience = load, patience
        self._slot_of: dict[bytes, _Slot] = {}
        self._parked: dict[bytes, dict[Sequence, None]] = {}
        """The adapter that has waited longest comes first."""
        self._draining: _Slot | None = None
        self._clock = self._steps_waited = 0

    def parks(self, sequence: Sequence, start: int) -> bool:
        if (adapter := sequence.prompt.adapter) is None or self._is_open(adapter.digest):
            return False
        self._parked.setdefault(adapter.digest, {})[sequence] = None
        return True

    def poll(self, wake: Wake) -> list[Outcome]:
        outcomes = [outcome for slot in self._slots for outcome in self._end_load(slot)]
        self._draining = None
        if not self._start_loads(wake):
            self._steps_waited += 1
            if self._steps_waited > self._patience:
                in_use = (slot for slot in self._slots if not slot.is_promised)
                self._draining = min(in_use, key=lambda slot: len(slot.holders), default=None)
        for digest in list(filter(self._is_open, self._parked)):
            outcomes += [(sequence, None) for sequence in self._parked.pop(digest)]
        return outcomes

    def admit(self, sequence: Sequence) -> None:
        if slot := self._slot(sequence):
            slot.holders.add(sequence)
            slot.loaded_for = None

    def add_to(self, batch: Batch, chunks: list[Chunk]) -> Batch:
        numbers = [slot.number if (slot := self._slot(c.sequence)) else 0 for c in chunks]
        return replace(batch, lora_slots=np.array(numbers, np.int32)) if any(numbers) else batch

    def release(self, sequence: Sequence) -> None:
        if (adapter := sequence.prompt.adapter) is None:
            return
        if sequence in (parked := self._parked.get(adapter.digest, {})):
            del parked[sequence]
            if not parked:
                del self._parked[adapter.digest]
        if slot := self._slot(sequence):
            slot.holders.discard(sequence)
            slot.last_used = self._clock = self._clock + 1
            if slot.loaded_for is sequence:
                slot.loaded_for = None

    def _slot(self, sequence: Sequence) -> _Slot | None:
        adapter = sequence.prompt.adapter
        return None if adapter is None else self._slot_of.get(adapter.digest)

    def _is_open(self, digest: bytes) -> bool:
        slot = self._slot_of.get(digest)
        return slot is not None and not slot.loading and slot is not self._draining

    def _start_loads(self, wake: Wake) -> bool:
        """Returns whether every adapter that is waited for has a slot."""
        firsts = {d: next(iter(own)) for d, own in self._parked.items() if d not in self._slot_of}
        for digest in sorted(firsts, key=lambda digest: firsts[digest].priority):
            free = (slot for slot in self._slots if not slot.holders and not slot.is_promised)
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
        error, parked = slot.loading.exception(), self._parked.pop(slot.digest, {})
        slot.loading, self._steps_waited = None, 0
        if error is None:
            slot.loaded_for = next(iter(parked), None)
            if slot.loaded_for:  # As it will be when this poll is over.
                slot.loaded_for.is_parked = False
        else:  # Some ranks may have it, and the others a part of it.
            del self._slot_of[slot.digest]
            slot.digest, slot.last_used = b"", 0
        return [(sequence, error) for sequence in parked]
