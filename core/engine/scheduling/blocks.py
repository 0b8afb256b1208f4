"""The blocks of the KV cache: who holds each, and which prefix it stores."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from engine.contract import SCRATCH_BLOCK


class BlockPool:
    """A block that nobody holds keeps its prefix until its room is needed, oldest first."""

    def __init__(self, num_blocks: int) -> None:
        self.capacity = num_blocks - 1
        self._holders = [0] * num_blocks
        # A stack, so that the same few pages of memory are used again.
        self._empty = [block for block in reversed(range(num_blocks)) if block != SCRATCH_BLOCK]
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._prefix_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def lookup(self, prefixes: Iterable[bytes]) -> list[int]:
        """The blocks that store these prefixes, up to the first that none does."""
        found = []
        for prefix in prefixes:
            if (block := self._block_of.get(prefix)) is None:
                break
            found.append(block)
        return found

    def acquire(self, new: int, shared: Iterable[int] = ()) -> list[int] | None:
        """The `shared` blocks and `new` empty ones; or None, with nothing taken, if too few are."""
        blocks = list(shared)
        if new + sum(block in self._evictable for block in blocks) > self.free:
            return None
        for block in blocks:
            self._evictable.pop(block, None)
        blocks += [self._empty.pop() if self._empty else self._evict() for _ in range(new)]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        # From the end, since a prefix is of no use once its beginning is evicted.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._prefix_of:
                    self._evictable[block] = None
                else:
                    self._empty.append(block)

    def publish(self, block: int, prefix: bytes) -> None:
        """Offer a full block to later sequences that begin with the same tokens."""
        if prefix not in self._block_of:
            self._block_of[prefix], self._prefix_of[block] = block, prefix

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._block_of[self._prefix_of.pop(block)]
        return block
