"""How much more fits into the step that is being put together."""

from dataclasses import dataclass
from typing import NamedTuple

from engine.contract import Bucket, Capabilities
from engine.scheduling.sequence import Sequence


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logit_rows: int


class Chunk(NamedTuple):
    """Positions `start` to `end` of a sequence. The last `rows` of them give logits."""

    sequence: Sequence
    start: int
    end: int
    rows: int
    scores: int
    """How many of the rows, from the first, score the prompt."""
    samples: bool
    """Whether the last row yields a new token."""


class Room:
    def __init__(self, limits: Limits, capabilities: Capabilities) -> None:
        self._limits, self._capabilities = limits, capabilities
        self.chunks: list[Chunk] = []
        self._tokens = self._rows = self._query_len = self._context_len = 0

    def fit(self, sequence: Sequence, start: int) -> Chunk | None:
        """The longest chunk from `start` that the limits and the platform allow."""
        count = min(
            sequence.length - start,
            self._limits.max_num_batched_tokens - self._tokens,
            _within_rows(sequence, start, self._limits.max_logit_rows - self._rows),
        )
        if self._capabilities.static_shapes:
            buckets = self._capabilities.buckets
            count = min(count, max(self._within_bucket(sequence, start, b) for b in buckets))
        mixes = self.chunks and (count == 1) != (self._query_len == 1)
        if count <= 0 or (mixes and not self._capabilities.mixed_batches):
            return None
        end = start + count
        rows, scores = 1, 0
        if sequence.is_scoring and end > sequence.scored:
            rows = end - max(start, sequence.scored)
            scores = rows - (end == sequence.prompt_len)
        return Chunk(sequence, start, end, rows, scores, samples=end == sequence.length)

    def add(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self._tokens += chunk.end - chunk.start
        self._rows += chunk.rows
        self._query_len = max(self._query_len, chunk.end - chunk.start)
        self._context_len = max(self._context_len, chunk.end)

    def _within_bucket(self, sequence: Sequence, start: int, bucket: Bucket) -> int:
        if (
            len(self.chunks) >= bucket.sequences
            or self._query_len > bucket.query_len
            or self._context_len > bucket.context_len
        ):
            return 0
        rows = _within_rows(sequence, start, bucket.logit_rows - self._rows)
        return min(bucket.query_len, bucket.context_len - start, rows)


def _within_rows(sequence: Sequence, start: int, rows: int) -> int:
    """The most tokens from `start` that need no more than that many rows of logits."""
    if rows <= 0:
        return 0
    return max(sequence.scored - start, 0) + rows if sequence.is_scoring else sequence.length
