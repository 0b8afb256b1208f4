"""Slots of recurrent state: one for each running sequence, and snapshots in the others.

A snapshot takes no copy. At a block boundary the sequence's next step reads its slot and writes
another, and the old one joins the prefix cache as it is.
"""

from engine.contract import Batch
from engine.scheduling.blocks import BlockPool
from engine.scheduling.budget import Chunk
from engine.scheduling.sequence import Sequence


class StateSlots:
    def __init__(self, num_slots: int, block_size: int, snapshots: bool) -> None:
        self.pool = BlockPool(num_slots)
        self._block_size, self._snapshots = block_size, snapshots

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        """The longest prefix, of `limit` blocks or fewer, that has a snapshot."""
        while limit and sequence.block_hash(limit - 1, self._block_size) not in self.pool:
            limit -= 1
        return limit

    def lookup(self, sequence: Sequence, count: int) -> list[int]:
        """The snapshot after `count` blocks, if there is one."""
        return self.pool.lookup([sequence.block_hash(count - 1, self._block_size)]) if count else []

    def admit(self, sequence: Sequence, snapshot: list[int]) -> None:
        slots = self.pool.acquire(1, snapshot)
        sequence.read_slot, sequence.write_slot = slots[0], slots[-1]

    def choose(self, sequence: Sequence) -> None:
        """Choose the slots for its next chunk."""
        if not (start := sequence.computed):  # `admit` has chosen those of its first.
            return
        sequence.read_slot = sequence.write_slot
        if start % self._block_size or not self._snapshots:
            return
        block_hash = sequence.block_hash(start // self._block_size - 1, self._block_size)
        if block_hash in self.pool:
            return
        if start >= sequence.prompt_len:  # The next chat turn needs only the output's last one.
            self.pool.uncache(sequence.output_snapshot)
            sequence.output_snapshot = block_hash
        if self.pool.free:
            self.pool.cache(sequence.read_slot, block_hash)
            (sequence.write_slot,) = self.pool.acquire(1)

    def end_step(self, chunks: list[Chunk], batch: Batch) -> None:
        """Release the snapshots that a finished step has read."""
        assert batch.read_slots is not None and batch.write_slots is not None
        for row in (batch.read_slots != batch.write_slots).nonzero()[0]:
            sequence, start = chunks[row].sequence, chunks[row].start
            wanted = start >= sequence.prompt_len or start in sequence.branch_points
            self.pool.release([int(batch.read_slots[row])], evict_first=not wanted)

    def release(self, sequence: Sequence) -> None:
        self.pool.release([sequence.write_slot])
