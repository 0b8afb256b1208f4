"""The scheduler of a pooling model. An input ends with its last chunk, and nothing is sampled."""

from dataclasses import replace

import numpy as np

from engine.contract import Capabilities
from engine.scheduling.batching import pack_batch
from engine.scheduling.budget import Limits, StepBudget
from engine.scheduling.cache import CacheManager
from engine.scheduling.prerequisites import Prerequisites
from engine.scheduling.scheduler import ScheduledStep, Scheduler
from engine.scheduling.sequence import Sequence


class PoolingScheduler(Scheduler):
    """Call `update_pooled` in place of `update`."""

    def __init__(
        self,
        limits: Limits,
        capabilities: Capabilities,
        cache: CacheManager,
        *,
        bidirectional: bool = False,
        second_segment_at: int | None = None,
        long_rope_after: int | None = None,
        prerequisites: Prerequisites | None = None,
    ) -> None:
        """With `second_segment_at`, a pair's second text has that added to its rope positions."""
        super().__init__(
            limits,
            capabilities,
            cache,
            vocab_size=0,
            long_rope_after=long_rope_after,
            prerequisites=prerequisites,
        )
        self._bidirectional, self._second_segment_at = bidirectional, second_segment_at
        # No step needs the result of the one before, so any platform can have one queued.
        self._overlaps = True

    def update_pooled(self, step: ScheduledStep) -> list[tuple[int, Sequence]]:
        """The inputs that the step has finished, each with its index in the batch."""
        self._steps_in_flight -= 1
        finished = []
        for index, chunk in enumerate(step.chunks):
            sequence = chunk.sequence
            sequence.steps_in_flight -= 1
            sequence.pending_tokens -= chunk.samples
            sequence.length -= chunk.samples
            if chunk.samples and not sequence.finish_reason:
                finished.append((index, sequence))
            if chunk.samples or sequence.finish_reason:
                self.finish(sequence)
        if self.cache.end_step(step.chunks, step.batch):
            self._out_of_capacity = False
        return finished

    def _pack(self, budget: StepBudget) -> ScheduledStep:
        batch = pack_batch(budget.chunks, self._capabilities.block_size)
        sequences, firsts = [chunk.sequence for chunk in budget.chunks], batch.query_start.tolist()
        # A range ends at the last token, and so is what `pack_batch` has taken.
        if any(s.pooled_rows and not isinstance(s.pooled_rows, range) for s in sequences):
            rows = [
                f + row for f, s in zip(firsts, sequences, strict=False) for row in s.pooled_rows
            ]
            batch = replace(batch, logit_rows=np.array(rows, np.int32))
        if self._bidirectional:
            batch = replace(batch, attention_ends=np.repeat(batch.context_lens, batch.query_lens))
        if self._second_segment_at is not None:
            rope = batch.positions.copy()
            for index, sequence in enumerate(sequences):
                if (second := sequence.second_segment) is not None:
                    rope[firsts[index] + second : firsts[index + 1]] += self._second_segment_at
            batch = replace(batch, rope_positions=rope)
        return ScheduledStep(budget.chunks, batch, None)
