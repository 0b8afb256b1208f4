"""The KV blocks of one cache group, or the state slots, with reference counts and hashes."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from engine.contract import SCRATCH_BLOCK


class BlockPool:
    """An unreferenced block stays in the prefix cache until evicted, least recently used first."""

    def __init__(self, num_blocks: int) -> None:
        self.capacity = num_blocks - 1
        self._ref_counts = [0] * num_blocks
        # A stack, so that the same few pages of memory are used again.
        self._empty = [block for block in reversed(range(num_blocks)) if block != SCRATCH_BLOCK]
        self._evict_first: OrderedDict[int, None] = OrderedDict()
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evict_first) + len(self._evictable)

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._block_of

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks with these hashes, up to the first miss."""
        found = []
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            found.append(block)
        return found

    def needed(self, new: int, shared: Iterable[int] = ()) -> int:
        """How many of the free blocks `acquire` would take."""
        return new + [self._ref_counts[block] for block in shared].count(0)

    def acquire(self, new: int, shared: Iterable[int] = ()) -> list[int]:
        """The `shared` blocks and `new` empty ones. Enough must be free."""
        blocks = list(shared)
        for block in blocks:
            if not self._ref_counts[block]:
                self._unqueue(block)
        blocks += [self._empty.pop() if self._empty else self._evict() for _ in range(new)]
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def release(self, blocks: Sequence[int], *, evict_first: bool = False) -> None:
        """`evict_first` is for those that are unlikely to be asked for again."""
        queue = self._evict_first if evict_first else self._evictable
        # From the end, since a prefix is of no use once its beginning is evicted.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                if block in self._hash_of:
                    queue[block] = None
                else:
                    self._empty.append(block)

    def touch(self, blocks: Iterable[int]) -> None:
        """Count blocks that `lookup` found as used just now."""
        self.release(self.acquire(0, blocks))

    def cache(self, block: int, block_hash: bytes) -> None:
        """Offer a full block to later sequences that begin with the same tokens."""
        if block_hash not in self._block_of:
            self._block_of[block_hash], self._hash_of[block] = block, block_hash

    def uncache(self, block_hash: bytes) -> None:
        """Undo `cache`, unless the block has been evicted since."""
        if (block := self._block_of.pop(block_hash, None)) is not None:
            del self._hash_of[block]
            if not self._ref_counts[block]:
                self._unqueue(block)
                self._empty.append(block)

    def _unqueue(self, block: int) -> None:
        del (self._evictable if block in self._evictable else self._evict_first)[block]

    def _evict(self) -> int:
        block, _ = (self._evict_first or self._evictable).popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block
