"""With static shapes a step may hold only some of the sequences, so they run round-robin."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from engine.scheduling.buckets import Buckets
from engine.scheduling.budget import Chunk, StepBudget
from engine.scheduling.sequence import Sequence


class StepOrder(NamedTuple):
    running: Iterable[Sequence]
    """The running sequences, as they are offered to the step."""
    admits_first: bool
    """The waiting ones go before them all."""


class RoundRobin:
    """The least recently scheduled sequence goes first, and the waiting queue counts as one.

    The oldest prompt goes first at least every other time: with equal shares, all prefills
    would end late. Call `next` for each step that is tried, and `launched` for the one that runs.
    """

    def __init__(self, buckets: Buckets) -> None:
        self._buckets = buckets
        self._clock = self._queue_last_scheduled = 0
        self._oldest_prompt: Sequence | None = None
        self._prompt_gave_way = False

    def next(
        self,
        budget: StepBudget,
        remaining: range,
        running: list[Sequence],
        first_waiting: Sequence | None,
    ) -> StepOrder:
        ready = [s for s in running if s.length - s.computed in remaining]
        prompts = [s for s in ready if s.length - s.computed > 1]
        self._oldest_prompt = prompts[0] if prompts else None
        due = self._oldest_prompt if self._prompt_gave_way else None
        ready.sort(key=lambda s: (s is not due, s.last_scheduled))
        admits_first = (
            first_waiting is not None
            and due is None
            and all(self._queue_last_scheduled < s.last_scheduled for s in ready[:1])
            and all(self._gives_way(prompt, first_waiting) for prompt in prompts)
        )
        return StepOrder(self._grouped_by_context(budget, ready), admits_first)

    def launched(self, chunks: list[Chunk], anyone_waits: bool) -> None:
        """Call it before the sequences count the chunks as computed."""
        sequences = [chunk.sequence for chunk in chunks]
        for sequence in sequences:
            self._clock += 1
            sequence.last_scheduled = self._clock
        admitted = any(not sequence.computed for sequence in sequences)
        if admitted or not anyone_waits:
            self._queue_last_scheduled = self._clock
        if self._oldest_prompt:
            self._prompt_gave_way = self._oldest_prompt not in sequences

    def _grouped_by_context(self, budget: StepBudget, ready: list[Sequence]) -> Iterator[Sequence]:
        """Once one is in the step, those that need the same context bucket come next.

        Else each long sequence would have a narrow step of its own, filled up with short ones.
        """
        context_for, rest = self._buckets.context_for, iter(ready)
        while not budget.chunks:
            if (sequence := next(rest, None)) is None:
                return
            yield sequence
        context = context_for(budget.chunks[0].end)
        yield from sorted(rest, key=lambda s: context_for(s.computed + 1) != context)

    def _gives_way(self, prompt: Sequence, waiting: Sequence) -> bool:
        end = min(prompt.length, prompt.computed + self._buckets.longest_query)
        return prompt.gives_way_to(waiting, prompt.computed, end)
