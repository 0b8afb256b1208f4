"""With static shapes a step may hold only some of the sequences, so they take turns."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from engine.scheduling.buckets import Buckets
from engine.scheduling.budget import Chunk, StepBudget
from engine.scheduling.sequence import Sequence


class Turn(NamedTuple):
    order: Iterable[Sequence]
    """The running sequences, as they are offered a place in the step."""
    admits_first: bool
    """The waiting ones go before them all."""


class Turns:
    """Whoever has gone longest without a step goes first, and the queue counts as one more.

    The oldest prompt goes first at least every other time: if all prompts took equal turns, all
    would end late. Call `next` for each step that is tried, and `launched` for the one that runs.
    """

    def __init__(self, buckets: Buckets) -> None:
        self._buckets = buckets
        self._turns_taken = self._queue_last_turn = 0
        self._oldest_prompt: Sequence | None = None
        self._prompt_gave_way = False

    def next(
        self,
        budget: StepBudget,
        takes: range,
        running: list[Sequence],
        first_waiting: Sequence | None,
    ) -> Turn:
        ready = [s for s in running if s.length - s.computed in takes]
        prompts = [s for s in ready if s.length - s.computed > 1]
        self._oldest_prompt = prompts[0] if prompts else None
        due = self._oldest_prompt if self._prompt_gave_way else None
        ready.sort(key=lambda s: (s is not due, s.last_turn))
        admits_first = (
            first_waiting is not None
            and due is None
            and all(self._queue_last_turn < s.last_turn for s in ready[:1])
            and all(self._gives_way(prompt, first_waiting) for prompt in prompts)
        )
        return Turn(self._like_the_first(budget, ready), admits_first)

    def launched(self, chunks: list[Chunk], anyone_waits: bool) -> None:
        """Call it before the sequences count the chunks as computed."""
        sequences = [chunk.sequence for chunk in chunks]
        for sequence in sequences:
            self._turns_taken += 1
            sequence.last_turn = self._turns_taken
        admitted = any(not sequence.computed for sequence in sequences)
        if admitted or not anyone_waits:
            self._queue_last_turn = self._turns_taken
        if self._oldest_prompt:
            self._prompt_gave_way = self._oldest_prompt not in sequences

    def _like_the_first(self, budget: StepBudget, ready: list[Sequence]) -> Iterator[Sequence]:
        """Once one has a place, those that need the same context come next.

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
