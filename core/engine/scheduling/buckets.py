"""With static shapes: which buckets a step can still use, and which is the cheapest per token."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from engine.contract import Bucket
from engine.sdk._batches import step_cost

# Sequences share a step only if a longer one's context makes it at most this many times as slow.
_MAX_SLOWDOWN = 2


class Buckets:
    """A platform's buckets, with what each costs."""

    def __init__(self, buckets: tuple[Bucket, ...]) -> None:
        self.costs = sorted(((b, step_cost(b)) for b in buckets), key=lambda pair: pair[1])
        self.longest_query = max(bucket.query_len for bucket in buckets)
        self._contexts = sorted({bucket.context_len for bucket in buckets})

    def context_for(self, tokens: int) -> int:
        """The shortest context of a bucket that holds so many tokens, or the longest of all."""
        return self._contexts[bisect_left(self._contexts, tokens, hi=len(self._contexts) - 1)]


class OpenBuckets:
    """The buckets that hold a step's chunks so far, and can take another."""

    def __init__(self, buckets: Buckets) -> None:
        self._buckets, self._candidates = buckets, buckets.costs
        self._chunks = self._tokens = self._rows = 0
        self._shortest_context = 0
        self._cost = 0.0

    @property
    def is_full(self) -> bool:
        return not self._candidates

    def best_count(self, start: int, wanted: int, without_rows: int, minimum: int = 1) -> int:
        """How many of a chunk's tokens give the step the most tokens for its cost, or 0."""

        def tokens_per_cost(option: tuple[int, float]) -> float:
            count, cost = option
            steps = -(-wanted // count)  # The last of them may be nearly empty.
            return (self._tokens + wanted / steps) / cost

        options = (
            option for option in self._options(start, wanted, without_rows) if option[0] >= minimum
        )
        return max(options, key=tokens_per_cost, default=(0, 0))[0]

    def add(self, start: int, end: int, rows: int) -> None:
        self._chunks += 1
        self._tokens += end - start
        self._rows += rows
        self._shortest_context = min(self._shortest_context or end, end)
        holding = [
            (bucket, cost)
            for bucket, cost in self._candidates
            if end - start <= bucket.query_len
            and end <= bucket.context_len
            and self._rows <= bucket.logit_rows
        ]
        self._cost = holding[0][1]
        self._candidates = [pair for pair in holding if self._chunks < pair[0].sequences]

    def _options(self, start: int, wanted: int, without_rows: int) -> Iterator[tuple[int, float]]:
        """The tokens that each bucket would take, and its cost."""
        for bucket, cost in self._candidates:
            rows = bucket.logit_rows - self._rows
            count = min(wanted, bucket.query_len, bucket.context_len - start, without_rows + rows)
            if rows > 0 and count > 0 and self._may_share(bucket, cost, start + count):
                yield count, cost

    def _may_share(self, bucket: Bucket, cost: float, end: int) -> bool:
        if not self._chunks or cost <= self._cost:  # It takes what would be padding.
            return True
        needed = self._buckets.context_for(min(self._shortest_context, end))
        return cost <= _MAX_SLOWDOWN * step_cost(replace(bucket, context_len=needed))
