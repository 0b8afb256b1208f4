"""The KV cache manager: gives sequences their blocks and state slots, and finds prefix hits.

Full attention can resume from any block of a cached prefix. A sliding window or a recurrent layer
can resume only where its last blocks or a snapshot were kept, and memory does not allow that at
every block. So they are kept at a sequence's end and at its branch points, where later prompts are
likely to diverge from it.
"""

from typing import NamedTuple

from engine.contract import Batch, CachePlan
from engine.scheduling.budget import Chunk
from engine.scheduling.groups import CacheGroup
from engine.scheduling.sequence import Sequence
from engine.scheduling.slots import StateSlots

# A chat prompt ends in tokens that the next turn's history may lack, such as `<think>\n`.
_GENERATION_PROMPT_TOKENS = 8
# A branch point can cost a step and a slot, which fewer blocks than this are not worth.
_MIN_SHARED_BLOCKS = 3


class PrefixHit(NamedTuple):
    """What the prefix cache has for a waiting sequence."""

    start: int
    """Tokens that need not be computed."""
    stop: int
    """Where its first chunk ends at the latest."""
    blocks: list[list[int]]
    """For each group."""
    snapshot: list[int]
    branch_points: tuple[int, ...]
    is_pending: bool
    """This step computes some of its prefix, which it can read one step later."""


class CacheManager:
    """For each step call `begin_step`, `add_chunk` for each chunk, and `end_step` after it ran."""

    def __init__(
        self,
        plan: CachePlan,
        block_size: int,
        windows: list[int | None] | None = None,
        *,
        prefix_caching: bool,
    ) -> None:
        sizes = zip((plan.num_blocks, *plan.group_blocks), windows or [None], strict=True)
        self.groups = [
            CacheGroup(index, num_blocks, block_size, window)
            for index, (num_blocks, window) in enumerate(sizes)
        ]
        self.slots = (
            StateSlots(plan.num_slots, block_size, prefix_caching) if plan.num_slots else None
        )
        self.block_size, self._prefix_caching = block_size, prefix_caching
        self._parts: list[CacheGroup | StateSlots] = [
            *self.groups,
            *([self.slots] if self.slots else []),
        ]
        self._windowed = [group for group in self.groups if group.window]
        self._full = None if self.groups[0].window else self.groups[0]
        # Those that keep only a part of a prefix.
        self._partial = [part for part in self._parts if part is not self._full]
        self._being_computed: set[bytes] = set()
        self._refused_needs: list[int] = []

    @property
    def usage(self) -> float:
        """The fraction in use, of whichever pool is fullest."""
        return max(1 - part.pool.free / part.pool.capacity for part in self._parts)

    def begin_step(self) -> None:
        self._being_computed.clear()
        for group in self.groups:
            group.being_filled.clear()

    def lookup(self, sequence: Sequence) -> PrefixHit:
        if not self._prefix_caching:
            return PrefixHit(0, sequence.length, [[] for _ in self.groups], [], (), False)
        size = self.block_size
        # The cache holds no logits, so a token whose logits are wanted has to run.
        matched = (sequence.scored if sequence.is_scoring else sequence.length - 1) // size
        if self._full:
            matched = len(in_full := self._full.lookup(sequence, matched))
        count = self._longest_hit(sequence, matched)
        blocks = [
            in_full[:count] if group is self._full else group.lookup(sequence, count)
            for group in self.groups
        ]
        pairs = zip(self.groups, blocks, strict=True)
        is_pending = not all(group.being_filled.isdisjoint(shared) for group, shared in pairs)
        if not self._partial:
            return PrefixHit(count * size, sequence.length, blocks, [], (), is_pending)

        prompt_end = self._prompt_end(sequence)
        # An earlier prompt had this prefix, such as a system prompt, but kept no window or state.
        missed = range(count, self._outside_spans(sequence, min(matched, prompt_end)))
        is_pending |= any(
            sequence.block_hash(index, size) in self._being_computed for index in missed
        )
        branch = [missed.stop] if len(missed) >= _MIN_SHARED_BLOCKS else []
        points = tuple(point * size for point in (count, *branch, prompt_end))
        snapshot = self.slots.lookup(sequence, count) if self.slots else []
        stop = self._next_snapshot(sequence, count * size, points)
        return PrefixHit(count * size, stop, blocks, snapshot, points, is_pending)

    def admit(self, sequence: Sequence, hit: PrefixHit, token_budget: int) -> bool:
        """Allocate its blocks and slot: all of them, or none."""
        wanted = [
            (group, group.new_blocks(sequence, hit.start, token_budget), shared)
            for group, shared in zip(self.groups, hit.blocks, strict=True)
        ]
        needs = [group.pool.needed(new, shared) for group, new, shared in wanted]
        needs += [self.slots.pool.needed(1, hit.snapshot)] if self.slots else []
        if not self._has_free(needs):
            self._refused_needs = needs
            return False
        sequence.tables = [group.new_table(hit.start, shared, new) for group, new, shared in wanted]
        sequence.allocated = min(map(len, sequence.tables)) * self.block_size
        sequence.hashed_blocks, sequence.window_position = hit.start // self.block_size, hit.start
        sequence.branch_points = hit.branch_points
        if self.slots:
            self.slots.admit(sequence, hit.snapshot)
        return True

    def token_limit(self, sequence: Sequence, sharers: int = 1) -> int:
        """The tokens that it can have blocks for, with an equal share of the free ones."""
        pairs = zip(self.groups, sequence.tables, strict=True)
        blocks = min(len(table) + group.pool.free // sharers for group, table in pairs)
        return blocks * self.block_size

    def prefill_stop(self, sequence: Sequence) -> int:
        """Where a running sequence's next chunk ends at the latest."""
        stop = self._next_snapshot(sequence, sequence.computed, sequence.branch_points)
        # A window takes its blocks chunk by chunk, and a short chunk is better than none.
        if self._windowed and (limit := self.token_limit(sequence)) > sequence.computed:
            return min(stop, max(limit, sequence.prompt.first_cut(sequence.computed)))
        return stop

    def grow(self, sequence: Sequence, end: int) -> bool:
        """Allocate blocks up to position `end`: in all groups, or in none."""
        if end > self.token_limit(sequence):
            return False
        width = -(-end // self.block_size)
        for group, table in zip(self.groups, sequence.tables, strict=True):
            table.extend(group.pool.acquire(max(0, width - len(table))))
        sequence.allocated = max(sequence.allocated, width * self.block_size)
        return True

    def add_chunk(self, chunk: Chunk) -> bool:
        """Hashes the blocks that the chunk will fill. Returns whether any is of the prompt."""
        sequence, size = chunk.sequence, self.block_size
        if self.slots:
            self.slots.choose(sequence)
        if not self._prefix_caching or chunk.end // size == sequence.hashed_blocks:
            return False
        first = sequence.hashed_blocks
        sequence.hashed_blocks = min(chunk.end, sequence.length - sequence.pending_tokens) // size
        for index in range(first, sequence.hashed_blocks):
            self._being_computed.add(block_hash := sequence.block_hash(index, size))
            for group in self.groups:
                group.cache_block(sequence, index, block_hash)
        return first < sequence.prompt_len // size

    def end_step(self, chunks: list[Chunk], batch: Batch) -> bool:
        """Free what no step after this one reads.

        Returns whether enough is now free for the sequence that `admit` last refused.
        """
        if not self._partial:
            return False
        if self.slots:
            self.slots.end_step(chunks, batch)
        for sequence, _, end, _, _, _, drafts in chunks if self._windowed else ():
            if sequence.tables:
                position = sequence.computed if drafts else end  # Some may have been rejected.
                for group in self._windowed:
                    group.slide(sequence, position)
                sequence.window_position = position
        if not (self._refused_needs and self._has_free(self._refused_needs)):
            return False
        self._refused_needs = []
        return True

    def release(self, sequence: Sequence) -> None:
        """Call it only once no step in flight has the sequence."""
        if sequence.hashed_blocks >= (prompt_end := self._prompt_end(sequence)):
            for part in self._partial:  # These were released before decoding, so are old by now.
                part.pool.touch(part.lookup(sequence, prompt_end))
        for part in self._parts:
            part.release(sequence)
        sequence.tables, sequence.computed = [], 0

    def _longest_hit(self, sequence: Sequence, limit: int) -> int:
        while True:
            hits = (part.longest_hit(sequence, limit) for part in self._partial)
            if (count := self._outside_spans(sequence, min(hits, default=limit))) == limit:
                return count
            limit = count

    def _prompt_end(self, sequence: Sequence) -> int:
        """The blocks of its prompt that the next turn of a chat begins with."""
        blocks = max(0, sequence.prompt_len - _GENERATION_PROMPT_TOKENS) // self.block_size
        return self._outside_spans(sequence, blocks)

    def _outside_spans(self, sequence: Sequence, blocks: int) -> int:
        """The most blocks, up to this many, after which a step may begin."""
        prompt, size = sequence.prompt, self.block_size
        while prompt.spans and (fewer := prompt.cut_before(blocks * size) // size) < blocks:
            blocks = fewer
        return blocks

    def _next_snapshot(self, sequence: Sequence, start: int, points: tuple[int, ...]) -> int:
        """A step leaves only the state after its last token, so a chunk ends where one is due."""
        ahead = (point for point in points if point > start) if self.slots else ()
        return min(ahead, default=sequence.length)

    def _has_free(self, needs: list[int]) -> bool:
        return all(part.pool.free >= need for part, need in zip(self._parts, needs, strict=True))
