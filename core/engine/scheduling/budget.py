"""The token budget: how much more fits into the step that is being scheduled."""

from dataclasses import dataclass
from typing import NamedTuple

from engine.contract import Capabilities
from engine.scheduling.buckets import Buckets, OpenBuckets
from engine.scheduling.sequence import Sequence


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logit_rows: int

    def longest_chunk(self, capabilities: Capabilities, context: int, rows: int | None) -> int:
        """The most tokens that a step can take at any position, with this many rows of
        logits. None is a row for each token."""
        shapes = [(self.max_num_batched_tokens, self.max_logit_rows)]
        if capabilities.static_shapes:
            shapes = [
                (min(b.query_len, shapes[0][0]), min(b.logit_rows, shapes[0][1]))
                for b in capabilities.buckets
                if b.context_len >= context
            ]
        fitting = (min(n, max_rows) if (rows or n) > max_rows else n for n, max_rows in shapes)
        return max(fitting, default=0)


class Chunk(NamedTuple):
    """Positions `start` to `end` of a sequence. The last `rows` of them give logits."""

    sequence: Sequence
    start: int
    end: int
    rows: int
    scores: int
    """How many of the rows, from the first, score the prompt."""
    samples: bool
    """Whether it reaches the sequence's last token, whose row yields a new one."""
    drafts: tuple[int, ...] = ()
    """Draft tokens that follow. Each has a position before `end`, and one of the rows."""


class StepBudget:
    def __init__(self, limits: Limits, mixed_batches: bool, static: Buckets | None) -> None:
        self._limits, self._mixed_batches = limits, mixed_batches
        self._buckets = OpenBuckets(static) if static else None
        self.chunks: list[Chunk] = []
        self._tokens = self.rows = 0
        self._takes_any_shape = mixed_batches and not static

    @property
    def is_full(self) -> bool:
        limits = self._limits
        return self._tokens >= limits.max_num_batched_tokens or self.rows >= limits.max_logit_rows

    def fit(self, sequence: Sequence, start: int, stop: int) -> Chunk | None:
        """The longest chunk between those positions that fits, cut for the cheapest bucket."""
        if start + 1 == sequence.length and self._takes_any_shape:  # Decoding, the usual case.
            return None if self.is_full else Chunk(sequence, start, start + 1, 1, 0, True, ())
        if self._buckets and self._buckets.is_full:
            return None
        if rows := len(sequence.pooled_rows):
            count = self._max_tokens(sequence, 0, stop, stop - rows, minimum=stop)
            return Chunk(sequence, 0, stop, rows, 0, True) if count else None
        unscored = max(sequence.scored - start, 0) if sequence.is_scoring else sequence.length
        minimum = sequence.prompt.first_cut(start) - start
        if not (count := self._max_tokens(sequence, start, stop - start, unscored, minimum)):
            return None
        end = start + count
        rows, scores = 1, 0
        if sequence.is_scoring and end > sequence.scored:
            rows = end - max(start, sequence.scored)
            scores = rows - (end == sequence.prompt_len)
        return Chunk(sequence, start, end, rows, scores, samples=end == sequence.length)

    def with_drafts(self, chunk: Chunk, drafts: list[int]) -> Chunk:
        """A decoding chunk, with as many of the drafts as fit."""
        count = max(1, self._max_tokens(chunk.sequence, chunk.start, 1 + len(drafts), 0))
        return chunk._replace(
            end=chunk.start + count, rows=count, drafts=tuple(drafts[: count - 1])
        )

    def add(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        _, start, end, rows, _, _, _ = chunk
        self._tokens += end - start
        self.rows += rows
        if self._buckets:
            self._buckets.add(start, end, rows)

    def _max_tokens(
        self, sequence: Sequence, start: int, wanted: int, without_rows: int, minimum: int = 1
    ) -> int:
        """Each token after the first `without_rows` takes a row of logits, and the last always."""
        if self.is_full:
            return 0
        tokens = self._limits.max_num_batched_tokens - self._tokens
        count = min(wanted, tokens, without_rows + self._limits.max_logit_rows - self.rows)
        if self._buckets:
            count = self._buckets.best_count(start, count, without_rows, minimum)
        if count < minimum:
            return 0
        if sequence.prompt.spans:
            count = sequence.prompt.cut_before(start + count) - start
        decodes = self._tokens == len(self.chunks)
        mixes = self.chunks and (count == 1) != decodes
        return 0 if mixes and not self._mixed_batches else count
