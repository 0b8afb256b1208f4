"""Decides what runs in each step: first come, first served, within what the platform declares."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from engine._speculation import Speculation
from engine.contract import Batch, Capabilities, Feature, Sampling, StepResult
from engine.scheduling.batching import pack_batch
from engine.scheduling.blocks import BlockPool
from engine.scheduling.drafts import Drafter
from engine.scheduling.room import Chunk, Limits, Room
from engine.scheduling.sampling import pack_sampling
from engine.scheduling.sequence import Sequence

# Whether a step takes a sequence with that many tokens left to run.
_Kind = Callable[[int], bool]
_MIXED: list[_Kind] = [lambda tokens: tokens > 0]
_UNMIXED: list[_Kind] = [lambda tokens: tokens > 1, lambda tokens: tokens == 1]


@dataclass(frozen=True)
class Step:
    chunks: list[Chunk]
    batch: Batch
    sampling: Sampling


class Progress(NamedTuple):
    """Which rows of a step's result belong to a sequence."""

    sequence: Sequence
    prompt_rows: range
    """Those that scored its prompt."""
    token_rows: range
    """Those whose tokens were appended to it."""


class Scheduler:
    """Call `update` for each step that `schedule` returns, in the same order."""

    def __init__(
        self,
        limits: Limits,
        capabilities: Capabilities,
        *,
        num_blocks: int,
        vocab_size: int,
        prefix_caching: bool,
        speculation: Speculation | None = None,
    ) -> None:
        self.pool = BlockPool(num_blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._limits, self._capabilities = limits, capabilities
        self._block_size = capabilities.block_size
        self._vocab_size = vocab_size
        self._prefix_caching = prefix_caching
        self._speculation = speculation
        self._kinds = deque(_MIXED if capabilities.mixed_batches else _UNMIXED)
        self._steps_in_flight = 0
        self._short_of_blocks = False
        self._being_filled: set[int] = set()

    def add(self, sequence: Sequence) -> None:
        if self._speculation and not sequence.needs_last_token:
            sequence.drafter = Drafter(self._speculation)
        self.waiting.append(sequence)

    def finish(self, sequence: Sequence) -> None:
        """End a sequence wherever it is. Results that are still in flight for it are dropped."""
        if sequence.blocks:
            if sequence in self.running:
                self.running.remove(sequence)
            if not sequence.steps_in_flight:  # Else they are still being written; see `update`.
                self._release(sequence)
        elif not sequence.finish_reason:
            self.waiting.remove(sequence)
        sequence.finish_reason = sequence.finish_reason or "stop"

    def schedule(self) -> Step | None:
        """The next step, or None if there is none until something is added or updated."""
        if self._steps_in_flight and not self._may_overlap():
            return None
        self._short_of_blocks = False
        self._being_filled.clear()
        for _ in range(len(self._kinds)):
            room, takes = Room(self._limits, self._capabilities), self._kinds[0]
            self._kinds.rotate()  # Where prefill and decode cannot mix, they take turns.
            self._continue_running(room, takes)
            if not self._short_of_blocks:
                self._admit_waiting(room, takes)
            if room.chunks:
                return self._launch(room.chunks)
        return None

    def update(self, step: Step, result: StepResult) -> list[Progress]:
        self._steps_in_flight -= 1
        token_ids, progress, end = result.token_ids.tolist(), [], 0
        for chunk in step.chunks:
            sequence, first, end = chunk.sequence, end, end + chunk.rows
            sequence.steps_in_flight -= 1
            sequence.awaited -= chunk.samples
            if not sequence.finish_reason and (chunk.samples or chunk.scores):
                sampled = end - 1 - len(chunk.drafts)
                appended = _append(chunk, token_ids[sampled:end]) if chunk.samples else 0
                prompt_rows = range(first, first + chunk.scores)
                progress.append(Progress(sequence, prompt_rows, range(sampled, sampled + appended)))
            if sequence.finish_reason:
                self.finish(sequence)
        return progress

    def _may_overlap(self) -> bool:
        return (
            Feature.OVERLAP in self._capabilities.features
            and self._steps_in_flight == 1
            and not self._short_of_blocks  # Preemption waits until nothing is in flight.
            and not self._speculation
            and not any(sequence.needs_last_token for sequence in self.running)
        )

    def _continue_running(self, room: Room, takes: _Kind) -> None:
        # Preemption shortens the list from its end while this walks it.
        for sequence in self.running:
            if takes(sequence.uncomputed) and (chunk := room.fit(sequence, sequence.computed)):
                if not self._grow(sequence, chunk.end):
                    return
                self._place(room, self._speculate(room, chunk) if self._speculation else chunk)

    def _speculate(self, room: Room, chunk: Chunk) -> Chunk:
        sequence, capabilities, limits = chunk.sequence, self._capabilities, self._limits
        if sequence.drafter is None or not chunk.samples or chunk.end - chunk.start > 1:
            return chunk
        # Guesses take only what is spare: no other sequence's place, rows or blocks.
        crowds_out = capabilities.static_shapes or not capabilities.mixed_batches
        if crowds_out and len(self.running) + len(self.waiting) > 1:
            return chunk
        most = min(
            min(limits.max_logit_rows, limits.max_num_batched_tokens) // len(self.running) - 1,
            sequence.prompt_len + sequence.max_tokens - chunk.end - 1,
            (len(sequence.blocks) + self.pool.free // len(self.running)) * self._block_size
            - chunk.end,
        )
        chunk = room.with_drafts(chunk, sequence.drafter.propose(sequence.tokens, most))
        self._grow(sequence, chunk.end)
        return chunk

    def _grow(self, sequence: Sequence, length: int) -> bool:
        """Give it blocks for that many tokens, at the cost of younger sequences if need be."""
        if (missing := self._blocks_for(length) - len(sequence.blocks)) <= 0:
            return True
        while (blocks := self.pool.acquire(missing)) is None:
            self._short_of_blocks = True
            if self._steps_in_flight or self.running[-1] is sequence:
                return False
            victim = self.running.pop()
            self._release(victim)
            self.waiting.appendleft(victim)
            self.preemptions += 1
        sequence.blocks += blocks
        return True

    def _admit_waiting(self, room: Room, takes: _Kind) -> None:
        while self.waiting and len(self.running) < self._limits.max_num_seqs:
            sequence = self.waiting[0]
            shared = self._cached_blocks(sequence)
            if not self._being_filled.isdisjoint(shared):
                return  # One step later it can read them, and need not compute them again.
            start = len(shared) * self._block_size
            if not takes(sequence.length - start) or not (chunk := room.fit(sequence, start)):
                return
            # Blocks for all its tokens at once: a prompt admitted in part would only be preempted.
            blocks = self.pool.acquire(self._blocks_for(sequence.length) - len(shared), shared)
            if blocks is None:
                return
            sequence.blocks, sequence.published = blocks, len(shared)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = start
            self.running.append(self.waiting.popleft())
            self._place(room, chunk)

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        if not self._prefix_caching:
            return []
        # The cache holds no logits, so a token whose logits are wanted has to run.
        reusable = sequence.scored if sequence.is_scoring else sequence.length - 1
        return self.pool.lookup(sequence.prefixes(reusable // self._block_size, self._block_size))

    def _place(self, room: Room, chunk: Chunk) -> None:
        room.add(chunk)
        sequence = chunk.sequence
        full = min(chunk.end, len(sequence.tokens)) // self._block_size
        if self._prefix_caching and full > sequence.published:
            prefixes = sequence.prefixes(full, self._block_size)
            for index in range(sequence.published, full):
                self.pool.publish(sequence.blocks[index], prefixes[index])
                self._being_filled.add(sequence.blocks[index])
            sequence.published = full

    def _launch(self, chunks: list[Chunk]) -> Step:
        step = Step(
            chunks, pack_batch(chunks, self._block_size), pack_sampling(chunks, self._vocab_size)
        )
        self._steps_in_flight += 1
        rows = 0
        for chunk in chunks:
            sequence, rows = chunk.sequence, rows + chunk.rows
            sequence.steps_in_flight += 1
            sequence.computed = chunk.end
            sequence.scored += chunk.scores
            if chunk.samples:
                sequence.awaited += 1
                sequence.awaited_row = rows - 1
        return step

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)


def _append(chunk: Chunk, sampled: list[int]) -> int:
    """Append the samples that hold, which are those that follow right guesses, and count them."""
    sequence, before = chunk.sequence, len(chunk.sequence.tokens)
    if sequence.max_tokens == 0:
        sequence.finish_reason = "length"
        return 0
    for token, guess in zip(sampled, (*chunk.drafts, None), strict=True):
        sequence.append(token)
        if token != guess or sequence.finish_reason:
            break
    appended = len(sequence.tokens) - before
    if chunk.drafts and sequence.drafter:
        sequence.drafter.record(len(chunk.drafts), appended - 1)
        sequence.computed = len(sequence.tokens) - 1  # What wrong guesses wrote is stale.
    return appended
