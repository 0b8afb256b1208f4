"""Decides what runs in each step: clients take turns, within what the platform declares."""

import sys
import time
from bisect import insort
from collections import deque
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from engine._speculation import Speculation
from engine.contract import Batch, Capabilities, Feature, Sampling, StepResult
from engine.scheduling.batching import pack_batch
from engine.scheduling.buckets import Buckets
from engine.scheduling.budget import Chunk, Limits, StepBudget
from engine.scheduling.cache import Cache, Hit
from engine.scheduling.drafts import Drafter
from engine.scheduling.penalties import Penalties
from engine.scheduling.prerequisites import Prerequisites
from engine.scheduling.sampling import pack_sampling
from engine.scheduling.sequence import Sequence
from engine.scheduling.turns import Turn, Turns
from engine.scheduling.waiting import WaitingQueue

# A kind of step takes the sequences that have so many tokens left to run.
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
        cache: Cache,
        *,
        vocab_size: int,
        speculation: Speculation | None = None,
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
        self._turns = Turns(self._static) if self._static else None
        self._overlaps = Feature.OVERLAP in capabilities.features and not speculation
        self._steps_in_flight = 0
        self._short_of_blocks = False
        # The sequence at which admission last stopped, and whether that was for a seat or cache.
        self._stuck: Sequence | None = None
        self._stuck_for_space = False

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
                self.waiting.unseat(sequence)
                self._stuck_for_space = False
            if not sequence.steps_in_flight:  # Else they are still being written; see `update`.
                self._release(sequence)
        elif not sequence.finish_reason:
            self.waiting.remove(sequence)
            if self.prerequisites:
                self.prerequisites.release(sequence)
        sequence.finish_reason = sequence.finish_reason or "stop"
        sequence.client = sequence.penalties = sequence.drafter = None
        if sequence is self._stuck:
            self._stuck, self._stuck_for_space = None, False

    def schedule(self) -> ScheduledStep | None:
        """The next step, or None if there is none until something is added or updated."""
        if self._steps_in_flight and not self._may_overlap():
            return None
        if self.prerequisites:
            self.prerequisites.poll(self.waiting)
        if self._stuck_for_space and (victim := self._victim_for_newcomer()):
            if self._steps_in_flight:  # Preemption waits until nothing is in flight.
                return None
            self._preempt(victim)
        self._short_of_blocks = False
        self.cache.begin_step()
        for _ in range(len(self._kinds)):
            takes = self._kinds[0]
            self._kinds.rotate()  # Where prefill and decode cannot mix, they take turns.
            if (budget := self._fill(takes)).chunks:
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
            sequence.awaited -= samples
            sequence.length -= samples
            if not sequence.finish_reason and (samples or scores):
                sampled = end - 1 - len(drafts)
                new = sequence.accept(drafts, token_ids[sampled:end]) if samples else []
                prompt_rows = range(first, first + scores) if scores else _NO_ROWS
                token_rows = range(sampled, sampled + len(new))
                progress.append(Progress(sequence, prompt_rows, token_rows, new))
            if sequence.finish_reason:
                self.finish(sequence)
        if self.cache.settle(step.chunks, step.batch):
            self._stuck_for_space = False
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
            and not self._short_of_blocks  # Preemption waits until nothing is in flight.
        )

    def _fill(self, takes: range) -> StepBudget:
        budget = StepBudget(self._limits, self._capabilities.mixed_batches, self._static)
        turn = Turn(self.running, admits_first=False)
        if self._turns:
            first_waiting = self.waiting.peek() if self.waiting.ready else None
            turn = self._turns.next(budget, takes, self.running, first_waiting)
        if turn.admits_first and not self._short_of_blocks:
            self._admit_waiting(budget, takes)
        self._continue_running(turn.order, budget, takes)
        if not turn.admits_first and not self._short_of_blocks:
            self._admit_waiting(budget, takes)
        return budget

    def _continue_running(
        self, order: Iterable[Sequence], budget: StepBudget, takes: range
    ) -> None:
        last_short = self._long_rope_after
        # Preemption takes later sequences out of `self.running`, which this may be walking.
        for sequence in order:
            start, length = sequence.computed, sequence.length
            # The token that it awaits may end it, or its time with the short rope factors.
            awaits_last = sequence.awaited and (
                length >= sequence.prompt_len + sequence.max_tokens or start == last_short
            )
            if awaits_last or length - start not in takes or not sequence.tables:
                continue
            stop = length if length - start == 1 else self.cache.prefill_stop(sequence)
            if not (chunk := budget.fit(sequence, start, stop)):
                continue
            if chunk.end < stop and not self._static:
                chunk = (
                    budget.fit(sequence, start, chunk.end - self._left_to_others(chunk)) or chunk
                )
            if chunk.end <= sequence.allocated or self._grow(budget, chunk):
                self._place(budget, self._speculate(budget, chunk) if self._speculation else chunk)

    def _left_to_others(self, chunk: Chunk) -> int:
        """A prompt that takes several steps gives up to half of each to those behind it."""
        sequence, start, end = chunk.sequence, chunk.start, chunk.end
        behind = self.running[self.running.index(sequence) + 1 :]
        wanted = sum(other.length - other.computed for other in behind)
        if self.waiting.ready and not self._stuck_for_space:
            first = self.waiting.peek()
            if sequence.gives_way_to(first, start, end):
                wanted += first.length
        return min(wanted, (end - start) // 2)

    def _speculate(self, budget: StepBudget, chunk: Chunk) -> Chunk:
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
            self.cache.reach(sequence, len(self.running)) - chunk.end,
        )
        if self._long_rope_after and not sequence.rope_offset:
            most = min(most, self._long_rope_after - chunk.end)
        new_tokens = sequence.tokens(sequence.drafter.seen, sequence.length)
        chunk = budget.with_drafts(chunk, sequence.drafter.propose(new_tokens, most))
        self._grow(budget, chunk)
        return chunk

    def _grow(self, budget: StepBudget, chunk: Chunk) -> bool:
        """Give its sequence the blocks for it, at the cost of younger sequences if need be."""
        sequence = chunk.sequence
        while not self.cache.grow(sequence, chunk.end):
            self._short_of_blocks = True
            if self._steps_in_flight:
                return False
            victim = self._youngest_over_share() or self.running[-1]
            its_place, own_place = self.running.index(victim), self.running.index(sequence)
            if its_place <= own_place:
                if victim.client != sequence.client:
                    # The victim may be in this step. Ahead of it, this one wins in the next.
                    self.running[its_place], self.running[own_place] = sequence, victim
                return False
            if self._turns and any(placed.sequence is victim for placed in budget.chunks):
                return False  # It was the victim's turn, and will be this one's.
            self._preempt(victim)
        return True

    def _victim_for_newcomer(self) -> Sequence | None:
        if self._stuck is None or not self.running:
            return None
        last = self.running[-1]
        if self._stuck.priority < last.priority:
            return self._youngest_over_share() or last
        if self._stuck.priority > last.priority or self.waiting.has_seat(self._stuck.client):
            return None
        return self._youngest_over_share()

    def _youngest_over_share(self) -> Sequence | None:
        """Priority comes before shares, so it is none if another is less urgent."""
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

    def _admit_waiting(self, budget: StepBudget, takes: range) -> None:
        # These wait for the next step. They keep their seats, and hold up nobody behind them.
        deferred: list[Sequence] = []
        while self.waiting.ready:
            sequence = self.waiting.peek()
            if sequence is self._stuck and self._stuck_for_space:
                break  # Nothing has changed, and looking up a long prompt takes time.
            if len(self.running) + len(deferred) >= self._limits.max_num_seqs:
                self._stuck, self._stuck_for_space = sequence, not deferred
                break
            if budget.is_full:
                break
            hit = self.cache.lookup(sequence)
            if self.prerequisites and self.prerequisites.parks(sequence, hit.start, self.waiting):
                continue
            other_kind = sequence.length - hit.start not in takes
            if other_kind and sequence is self._stuck:
                break  # It has missed a step of its own kind, and overtaking could starve it.
            if other_kind or hit.is_pending:
                self.waiting.seat(sequence)
                deferred.append(sequence)
                continue
            chunk = budget.fit(sequence, hit.start, hit.stop)
            if not chunk or not self._admit(sequence, hit):
                self._stuck, self._stuck_for_space = sequence, chunk is not None
                break
            self._place(budget, chunk)
        for sequence in reversed(deferred):
            self.waiting.put_back(sequence)

    def _admit(self, sequence: Sequence, hit: Hit) -> bool:
        if not self.cache.admit(sequence, hit, self._limits.max_num_batched_tokens):
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens, sequence.scheduled_at = hit.start, time.monotonic()
            if sequence.is_adjusted:
                sequence.penalties = Penalties(sequence.params, sequence.prompt, sequence.stop_ids)
        if self.prerequisites:
            self.prerequisites.admit(sequence)
        self.waiting.seat(sequence)
        insort(self.running, sequence, key=_priority)
        if sequence is self._stuck:
            self._stuck = None
        return True

    def _place(self, budget: StepBudget, chunk: Chunk) -> None:
        budget.add(chunk)
        if self.cache.place(chunk):
            self._stuck_for_space = False  # It may share those blocks, and need fewer of its own.

    def _pack(self, budget: StepBudget) -> ScheduledStep:
        chunks = budget.chunks
        is_late = self._steps_in_flight and any(
            chunk.sequence.needs_last_token and chunk.sequence.awaited for chunk in chunks
        )
        sampling = None if is_late else pack_sampling(chunks, budget.rows, self._vocab_size)
        return ScheduledStep(chunks, pack_batch(chunks, self._capabilities.block_size), sampling)

    def _launch(self, budget: StepBudget) -> ScheduledStep:
        chunks, step = budget.chunks, self._pack(budget)
        if self.prerequisites:
            step = step._replace(batch=self.prerequisites.add_to(step.batch, chunks))
        self._steps_in_flight += 1
        if self._turns:
            self._turns.launched(chunks, anyone_waits=self.waiting.ready > 0)
        last_row = -1
        for sequence, _, end, rows, scores, samples, _ in chunks:
            last_row += rows
            sequence.steps_in_flight += 1
            sequence.computed = end
            if scores:
                sequence.scored += scores
                sequence.is_scoring = sequence.scored < sequence.prompt_len - 1
            if samples:
                sequence.awaited += 1
                sequence.length += 1
                sequence.awaited_row = last_row
        return step

    def _release(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        if self.prerequisites:
            self.prerequisites.release(sequence)
        self._stuck_for_space = False
