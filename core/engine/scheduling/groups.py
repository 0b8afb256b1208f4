"""One cache group: the blocks of the layers that have the same sliding window, or none."""

from array import array

from engine.contract import SCRATCH_BLOCK, Feature, ModelSpec
from engine.scheduling.blocks import BlockPool
from engine.scheduling.sequence import Sequence


def group_windows(model: ModelSpec) -> list[int | None]:
    """For each group, the window before which its blocks are freed."""
    if Feature.CACHE_GROUPS not in model.requires:
        return [None]
    windows = {layer.cache_group: layer.window for layer in model.layers}
    return [windows[group] for group in range(len(windows))]


class CacheGroup:
    def __init__(self, index: int, num_blocks: int, block_size: int, window: int | None) -> None:
        self.pool, self.window = BlockPool(num_blocks), window
        self.being_filled: set[int] = set()
        """The blocks that the step which is being scheduled fills."""
        self._index, self._block_size = index, block_size

    def first_needed(self, position: int) -> int:
        """The first block of its table that a sequence holds to resume from that position."""
        # One token more than attention reads, so that with a window of whole blocks a sequence
        # holds all that a prefix hit at its last block boundary needs.
        return max(0, position - self.window) // self._block_size if self.window else 0

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        """The longest prefix, of `limit` blocks or fewer, whose window is in the cache."""
        count = index = limit
        while index > self.first_needed(count * self._block_size):
            index -= 1
            if sequence.block_hash(index, self._block_size) not in self.pool:
                count = index
        return count

    def lookup(self, sequence: Sequence, count: int) -> list[int]:
        """The blocks that a hit of `count` blocks needs, up to the first that is missing."""
        size = self._block_size
        needed = range(self.first_needed(count * size), count)
        return self.pool.lookup(sequence.block_hash(index, size) for index in needed)

    def new_blocks(self, sequence: Sequence, start: int, token_budget: int) -> int:
        """How many it takes when it is admitted with a hit of `start` tokens."""
        # For all its tokens at once: a prompt admitted in part would only be preempted.
        end = sequence.length
        if self.window:  # It never needs more than a window and a chunk.
            end = min(end, max(start, self.window) + token_budget)
        return -(-(end - start) // self._block_size)

    def new_table(self, start: int, shared: list[int], new: int) -> "array[int]":
        table = array("i", [SCRATCH_BLOCK]) * self.first_needed(start)
        table.extend(self.pool.acquire(new, shared))
        return table

    def cache_block(self, sequence: Sequence, index: int, block_hash: bytes) -> None:
        # Accepted drafts can carry a small window past a block before it is cached.
        if (block := sequence.tables[self._index][index]) != SCRATCH_BLOCK:
            self.pool.cache(block, block_hash)
            self.being_filled.add(block)

    def slide(self, sequence: Sequence, position: int) -> None:
        """Free the blocks that leave the window as it moves on to that position."""
        table = sequence.tables[self._index]
        for index in range(
            self.first_needed(sequence.window_position), self.first_needed(position)
        ):
            # Else one long prompt would evict the windows that all other conversations resume from.
            wanted = any(
                self.first_needed(point) <= index < point // self._block_size
                for point in sequence.branch_points
            )
            self.pool.release([table[index]], evict_first=not wanted)
            table[index] = SCRATCH_BLOCK

    def release(self, sequence: Sequence) -> None:
        self.pool.release(
            sequence.tables[self._index][self.first_needed(sequence.window_position) :]
        )
