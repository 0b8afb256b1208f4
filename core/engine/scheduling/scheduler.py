"""Decides what runs in each step: continuous batching with chunked prefill and preemption."""

import sys
import time
from bisect import insort
from collections import deque
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from engine._speculation import SpeculativeConfig
from engine.contract import Batch, Capabilities, Feature, Sampling, StepResult
from engine.scheduling.batching import pack_batch
from engine.scheduling.buckets import Buckets
from engine.scheduling.budget import Chunk, Limits, StepBudget
from engine.scheduling.cache import CacheManager, PrefixHit
from engine.scheduling.drafts import Drafter
from engine.scheduling.penalties import Penalties
from engine.scheduling.prerequisites import Prerequisites
from engine.scheduling.round_robin import RoundRobin, StepOrder
from engine.scheduling.sampling import pack_sampling
from engine.scheduling.sequence import Sequence
from engine.scheduling.waiting import WaitingQueue

# For each kind of step: how many tokens a sequence may have left to compute. Unmixed batches are
# either prefill or decode.
_MIXED = [range(1, sys.maxsize)]
_UNMIXED = [range(2, sys.maxsize), range(1, 2)]
_NO_ROWS = range(0)
_priority = attrgetter("priority")


class ScheduledStep(NamedTuple):
    chunks: list[Chunk]
    batch: Batch
    sampling: Sampling | None
    """None if it depends on a token of the step before: see `Scheduler.late_sampling`."""


class Progress(NamedTuple):
    """Which rows of a step's result belong to a sequence."""

    sequence: Sequence
    prompt_rows: range
    """Those that scored its prompt."""
    token_rows: range
    """Those whose tokens were appended to it."""
    token_ids: list[int]


class Scheduler:
    """Call `update` for each step that `schedule` returns, in the same order."""

    def __init__(
        self,
        limits: Limits,
        capabilities: Capabilities,
        cache: CacheManager,
        *,
        vocab_size: int,
        speculation: SpeculativeConfig | None = None,
        long_rope_after: int | None = None,
        prerequisites: Prerequisites | None = None,
    ) -> None:
        assert not (speculation and cache.slots), "a state cannot take back a rejected draft"
        self.cache, self.prerequisites = cache, prerequisites
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []
        """By priority, and then by age."""
        self.preemptions = 0
        self._limits, self._capabilities = limits, capabilities
        self._vocab_size = vocab_size
        self._long_rope_after = long_rope_after
        self._speculation = speculation
        self._kinds = deque(_MIXED if capabilities.mixed_batches else _UNMIXED)
        self._static = Buckets(capabilities.buckets) if capabilities.static_shapes else None
        self._round_robin = RoundRobin(self._static) if self._static else None
        self._overlaps = Feature.OVERLAP in capabilities.features and not speculation
        self._steps_in_flight = 0
        self._out_of_blocks = False
        # The sequence at which admission last stopped, and whether it lacked capacity:
        # `max_num_seqs` or cache, which no later step has until something is freed.
        self._stalled: Sequence | None = None
        self._out_of_capacity = False

    def add(self, sequence: Sequence) -> None:
        if self._speculation and not sequence.needs_last_token:
            sequence.drafter = Drafter(self._speculation)
        if self._long_rope_after and sequence.length > self._long_rope_after:
            sequence.rope_offset = self._long_rope_after
        self.waiting.add(sequence)

    def finish(self, sequence: Sequence) -> None:
        """End a sequence wherever it is. Results that are still in flight for it are dropped."""
        if sequence.tables:
            if sequence in self.running:
                self.running.remove(sequence)
                self.waiting.count_stopped(sequence)
                self._out_of_capacity = False
            if not sequence.steps_in_flight:  # Else they are still being written; see `update`.
                self._release(sequence)
        elif not sequence.finish_reason:
            self.waiting.remove(sequence)
            if self.prerequisites:
                self.prerequisites.release(sequence)
        sequence.finish_reason = sequence.finish_reason or "stop"
        sequence.client = sequence.penalties = sequence.drafter = None
        if sequence is self._stalled:
            self._stalled, self._out_of_capacity = None, False

    def schedule(self) -> ScheduledStep | None:
        """The next step, or None if there is none until something is added or updated."""
        if self._steps_in_flight and not self._may_overlap():
            return None
        if self.prerequisites:
            self.prerequisites.poll(self.waiting)
        if self._out_of_capacity and (victim := self._victim_for_waiting()):
            if self._steps_in_flight:  # Preemption waits until nothing is in flight.
                return None
            self._preempt(victim)
        self._out_of_blocks = False
        self.cache.begin_step()
        for _ in range(len(self._kinds)):
            remaining = self._kinds[0]
            self._kinds.rotate()  # Where prefill and decode cannot mix, they alternate.
            if (budget := self._fill(remaining)).chunks:
                return self._launch(budget)
        return None

    def late_sampling(self, step: ScheduledStep) -> Sampling:
        """For a step that came without one, once the step before is updated and masks are new.

        So a penalty or a grammar holds up only this, and the forward pass runs meanwhile.
        """
        assert self._steps_in_flight == 1
        return pack_sampling(step.chunks, len(step.batch.logit_rows), self._vocab_size)

    def update(self, step: ScheduledStep, result: StepResult) -> list[Progress]:
        self._steps_in_flight -= 1
        token_ids, progress, end = result.token_ids.tolist(), [], 0
        for sequence, _, _, rows, scores, samples, drafts in step.chunks:
            first, end = end, end + rows
            sequence.steps_in_flight -= 1
            sequence.pending_tokens -= samples
            sequence.length -= samples
            if not sequence.finish_reason and (samples or scores):
                sampled = end - 1 - len(drafts)
                new = sequence.accept(drafts, token_ids[sampled:end]) if samples else []
                prompt_rows = range(first, first + scores) if scores else _NO_ROWS
                token_rows = range(sampled, sampled + len(new))
                progress.append(Progress(sequence, prompt_rows, token_rows, new))
            if sequence.finish_reason:
                self.finish(sequence)
        if self.cache.end_step(step.chunks, step.batch):
            self._out_of_capacity = False
        if self._long_rope_after:
            self._switch_to_long_rope(step.chunks, self._long_rope_after)
        return progress

    def _switch_to_long_rope(self, chunks: list[Chunk], limit: int) -> None:
        """A sequence that has outgrown the short factors is computed again with the long ones."""
        for chunk in chunks:
            sequence = chunk.sequence
            outgrown = sequence.length > limit and not sequence.rope_offset
            if outgrown and not sequence.finish_reason and not sequence.steps_in_flight:
                self._requeue(sequence)
                sequence.rope_offset = limit

    def _may_overlap(self) -> bool:
        return (
            self._overlaps
            and self._steps_in_flight == 1
            and not self._out_of_blocks  # Preemption waits until nothing is in flight.
        )

    def _fill(self, remaining: range) -> StepBudget:
        budget = StepBudget(self._limits, self._capabilities.mixed_batches, self._static)
        order = StepOrder(self.running, admits_first=False)
        if self._round_robin:
            first_waiting = self.waiting.peek() if self.waiting.ready else None
            order = self._round_robin.next(budget, remaining, self.running, first_waiting)
        if order.admits_first and not self._out_of_blocks:
            self._admit_waiting(budget, remaining)
        self._continue_running(order.running, budget, remaining)
        if not order.admits_first and not self._out_of_blocks:
            self._admit_waiting(budget, remaining)
        return budget

    def _continue_running(
        self, order: Iterable[Sequence], budget: StepBudget, remaining: range
    ) -> None:
        last_short = self._long_rope_after
        # Preemption takes later sequences out of `self.running`, which this may be walking.
        for sequence in order:
            start, length = sequence.computed, sequence.length
            # Its pending token is its last, or the last with LongRoPE's short factors.
            ends_with_pending = sequence.pending_tokens and (
                length >= sequence.prompt_len + sequence.max_tokens or start == last_short
            )
            if ends_with_pending or length - start not in remaining or not sequence.tables:
                continue
            stop = length if length - start == 1 else self.cache.prefill_stop(sequence)
            if not (chunk := budget.fit(sequence, start, stop)):
                continue
            if chunk.end < stop and not self._static:
                chunk = (
                    budget.fit(sequence, start, chunk.end - self._left_to_others(chunk)) or chunk
                )
            if chunk.end <= sequence.allocated or self._grow(budget, chunk):
                self._add_chunk(
                    budget, self._speculate(budget, chunk) if self._speculation else chunk
                )

    def _left_to_others(self, chunk: Chunk) -> int:
        """A prompt that takes several steps gives up to half of each to those behind it."""
        sequence, start, end = chunk.sequence, chunk.start, chunk.end
        behind = self.running[self.running.index(sequence) + 1 :]
        wanted = sum(other.length - other.computed for other in behind)
        if self.waiting.ready and not self._out_of_capacity:
            first = self.waiting.peek()
            if sequence.gives_way_to(first, start, end):
                wanted += first.length
        return min(wanted, (end - start) // 2)

    def _speculate(self, budget: StepBudget, chunk: Chunk) -> Chunk:
        sequence, capabilities, limits = chunk.sequence, self._capabilities, self._limits
        if sequence.drafter is None or not chunk.samples or chunk.end - chunk.start > 1:
            return chunk
        # Drafts take only what is spare: no other sequence's budget, rows or blocks.
        crowds_out = capabilities.static_shapes or not capabilities.mixed_batches
        if crowds_out and len(self.running) + len(self.waiting) > 1:
            return chunk
        limit = min(
            min(limits.max_logit_rows, limits.max_num_batched_tokens) // len(self.running) - 1,
            sequence.prompt_len + sequence.max_tokens - chunk.end - 1,
            self.cache.token_limit(sequence, len(self.running)) - chunk.end,
        )
        if self._long_rope_after and not sequence.rope_offset:
            limit = min(limit, self._long_rope_after - chunk.end)
        new_tokens = sequence.tokens(sequence.drafter.seen, sequence.length)
        chunk = budget.with_drafts(chunk, sequence.drafter.propose(new_tokens, limit))
        self._grow(budget, chunk)
        return chunk

    def _grow(self, budget: StepBudget, chunk: Chunk) -> bool:
        """Give its sequence the blocks for it, and preempt younger sequences if need be."""
        sequence = chunk.sequence
        while not self.cache.grow(sequence, chunk.end):
            self._out_of_blocks = True
            if self._steps_in_flight:
                return False
            victim = self._youngest_over_share() or self.running[-1]
            victim_index, own_index = self.running.index(victim), self.running.index(sequence)
            if victim_index <= own_index:
                if victim.client != sequence.client:
                    # The victim may be in this step. Ahead of it, this one wins in the next.
                    self.running[victim_index], self.running[own_index] = sequence, victim
                return False
            if self._round_robin and any(placed.sequence is victim for placed in budget.chunks):
                return False  # The victim is in this step. This one goes first in the next.
            self._preempt(victim)
        return True

    def _victim_for_waiting(self) -> Sequence | None:
        if self._stalled is None or not self.running:
            return None
        last = self.running[-1]
        if self._stalled.priority < last.priority:
            return self._youngest_over_share() or last
        if self._stalled.priority > last.priority or self.waiting.has_running(self._stalled.client):
            return None
        return self._youngest_over_share()

    def _youngest_over_share(self) -> Sequence | None:
        """Of a client over its fair share. None if another sequence has a worse priority."""
        for client in self.waiting.over_share():
            youngest = next(s for s in reversed(self.running) if s.client == client)
            return youngest if youngest.priority == self.running[-1].priority else None
        return None

    def _preempt(self, victim: Sequence) -> None:
        self._requeue(victim)
        self.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._release(sequence)
        self.waiting.put_back(sequence)

    def _admit_waiting(self, budget: StepBudget, remaining: range) -> None:
        # These wait for the next step. Until then they count as running, and delay no other.
        deferred: list[Sequence] = []
        while self.waiting.ready:
            sequence = self.waiting.peek()
            if sequence is self._stalled and self._out_of_capacity:
                break  # Nothing has changed, and looking up a long prompt takes time.
            if len(self.running) + len(deferred) >= self._limits.max_num_seqs:
                self._stalled, self._out_of_capacity = sequence, not deferred
                break
            if budget.is_full:
                break
            hit = self.cache.lookup(sequence)
            if self.prerequisites and self.prerequisites.suspend_if_unmet(
                sequence, hit.start, self.waiting
            ):
                continue
            other_kind = sequence.length - hit.start not in remaining
            if other_kind and sequence is self._stalled:
                break  # It has missed a step of its own kind, and overtaking could starve it.
            if other_kind or hit.is_pending:
                self.waiting.take(sequence)
                deferred.append(sequence)
                continue
            chunk = budget.fit(sequence, hit.start, hit.stop)
            if not chunk or not self._admit(sequence, hit):
                self._stalled, self._out_of_capacity = sequence, chunk is not None
                break
            self._add_chunk(budget, chunk)
        for sequence in reversed(deferred):
            self.waiting.put_back(sequence)

    def _admit(self, sequence: Sequence, hit: PrefixHit) -> bool:
        if not self.cache.admit(sequence, hit, self._limits.max_num_batched_tokens):
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens, sequence.scheduled_at = hit.start, time.monotonic()
            if sequence.is_adjusted:
                sequence.penalties = Penalties(sequence.params, sequence.prompt, sequence.stop_ids)
        if self.prerequisites:
            self.prerequisites.admit(sequence)
        self.waiting.take(sequence)
        insort(self.running, sequence, key=_priority)
        if sequence is self._stalled:
            self._stalled = None
        return True

    def _add_chunk(self, budget: StepBudget, chunk: Chunk) -> None:
        budget.add(chunk)
        if self.cache.add_chunk(chunk):
            self._out_of_capacity = False  # It may share those blocks, and need fewer of its own.

    def _pack(self, budget: StepBudget) -> ScheduledStep:
        chunks = budget.chunks
        is_late = self._steps_in_flight and any(
            chunk.sequence.needs_last_token and chunk.sequence.pending_tokens for chunk in chunks
        )
        sampling = None if is_late else pack_sampling(chunks, budget.rows, self._vocab_size)
        return ScheduledStep(chunks, pack_batch(chunks, self._capabilities.block_size), sampling)

    def _launch(self, budget: StepBudget) -> ScheduledStep:
        chunks, step = budget.chunks, self._pack(budget)
        if self.prerequisites:
            step = step._replace(batch=self.prerequisites.add_to(step.batch, chunks))
        self._steps_in_flight += 1
        if self._round_robin:
            self._round_robin.launched(chunks, anyone_waits=self.waiting.ready > 0)
        last_row = -1
        for sequence, _, end, rows, scores, samples, _ in chunks:
            last_row += rows
            sequence.steps_in_flight += 1
            sequence.computed = end
            if scores:
                sequence.scored += scores
                sequence.is_scoring = sequence.scored < sequence.prompt_len - 1
            if samples:
                sequence.pending_tokens += 1
                sequence.length += 1
                sequence.pending_row = last_row
        return step

    def _release(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        if self.prerequisites:
            self.prerequisites.release(sequence)
        self._out_of_capacity = False
