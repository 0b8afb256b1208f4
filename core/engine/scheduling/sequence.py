"""One choice of one request, as the scheduler sees it."""

from array import array
from collections.abc import Collection, Hashable, Set
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine._outputs import FinishReason
from engine._params import SamplingParams
from engine.scheduling.drafts import Drafter
from engine.scheduling.penalties import Penalties
from engine.scheduling.prompt import Prompt

# Dividing by less overflows, and the outcome is the greedy one anyway.
_MIN_TEMPERATURE = 1e-5
# The top token alone has more probability, and workers need a top-p above 0.
_MIN_TOP_P = 1e-9


@dataclass(eq=False, kw_only=True, slots=True)
class Sequence:
    """What each step reads is a field, and not a property, since that is much faster."""

    prompt: Prompt
    params: SamplingParams
    max_tokens: int
    stop_ids: Set[int]
    seed: int
    client: Hashable = None
    """Admission is fair among clients."""
    priority: int = 0
    """A lower value is admitted sooner and preempted later."""
    allowed: NDArray[np.int32] | None = None
    """The mask for the next token, if it has one, which its owner keeps up to date."""
    pooled_rows: Collection[int] = ()
    """For an input that is pooled in one step: the positions that are pooled, ascending."""
    second_segment: int | None = None
    """Of a pair of texts for a cross-encoder: where the second begins."""

    prompt_len: int = field(init=False)
    is_random: bool = field(init=False)
    is_adjusted: bool = field(init=False)
    needs_last_token: bool = field(init=False)
    """Whether sampling depends on the previous token, and so has to wait for it."""

    output: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    cached_tokens: int | None = None
    """What the prefix cache supplied when it was first admitted."""
    scheduled_at: float | None = None
    """`time.monotonic()` at that admission. Preemption changes neither."""
    drafter: Drafter | None = None
    penalties: Penalties | None = None
    """From its admission to its end, if it `is_adjusted`."""

    # These run ahead of `output`: they count the steps in flight as done.
    length: int = field(init=False)
    tables: "list[array[int]]" = field(default_factory=list)
    """From its admission to its release: a block table for each cache group."""
    allocated: int = 0
    """Positions that all of the tables reach."""
    computed: int = 0
    """Positions that are in the cache."""
    hashed_blocks: int = 0
    """Leading blocks that were added to the prefix cache."""
    scored: int = 0
    """Positions whose logits were used to score the next token of the prompt."""
    is_scoring: bool = field(init=False)
    pending_tokens: int = 0
    """Tokens that steps in flight will yield."""
    pending_row: int = -1
    """The row, in its step, of the last of those."""
    steps_in_flight: int = 0
    is_suspended: bool = False
    last_scheduled: int = 0
    """With static shapes: when its latest chunk ran, counted in chunks of all sequences."""

    rope_offset: int = 0
    """With LongRoPE, once it is past the original length: the first row of the long factors."""
    window_position: int = 0
    """The position that its sliding windows have moved to. No step starts before it."""
    branch_points: tuple[int, ...] = ()
    """Block boundaries where later prompts are likely to diverge from it."""
    read_slot: int = 0
    write_slot: int = 0
    """Those of its latest chunk, or 0 without recurrent state."""
    output_snapshot: bytes = b""
    """The hash of the latest snapshot within its output."""

    _hashes: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        params = self.params
        self.length = self.prompt_len = len(self.prompt.tokens)
        self.is_random = (
            params.temperature >= _MIN_TEMPERATURE
            and params.top_k != 1
            and params.top_p >= _MIN_TOP_P
        )
        self.is_scoring = params.prompt_logprobs is not None and self.prompt_len > 1
        penalized = params.presence_penalty or params.frequency_penalty
        masked = params.structured_outputs or params.bad_words
        self.needs_last_token = bool(penalized or params.repetition_penalty != 1 or masked)
        self.is_adjusted = self.needs_last_token or bool(
            params.logit_bias or params.min_tokens or params.allowed_token_ids
        )

    def tokens(self, start: int, end: int) -> list[int]:
        """Of the prompt and then the output, as far as they are known."""
        if start >= (first := self.prompt_len):
            return self.output[start - first : end - first]
        return self.prompt.tokens[start:end] + self.output[: max(0, end - first)]

    def gives_way_to(self, waiting: "Sequence", start: int, end: int) -> bool:
        """Whether this prompt, with that chunk next, lets a waiting sequence start beside it."""
        # One with the same text does better to wait, and find it in the prefix cache.
        alike = waiting.length >= end and waiting.tokens(start, end) == self.tokens(start, end)
        return waiting.client != self.client and not alike

    def append(self, token: int) -> None:
        self.output.append(token)
        self.length += 1
        if self.penalties and self.needs_last_token:
            self.penalties.count(token)
        if token in self.stop_ids:
            self.finish_reason = "stop"
        elif len(self.output) == self.max_tokens:
            self.finish_reason = "length"

    def accept(self, drafts: tuple[int, ...], sampled: list[int]) -> list[int]:
        """Append and return the first sample, and each that follows an accepted draft token."""
        if self.max_tokens == 0:
            self.finish_reason = "length"
            return []
        self.append(sampled[0])
        if not drafts:
            return sampled
        accepted = 0
        while (
            accepted < len(drafts)
            and sampled[accepted] == drafts[accepted]
            and not self.finish_reason
        ):
            accepted += 1
            self.append(sampled[accepted])
        if self.drafter:
            self.drafter.record(len(drafts), accepted)
        self.computed = self.length - 1  # The keys and values of rejected drafts are stale.
        return sampled[: accepted + 1]

    def block_hash(self, block: int, block_size: int) -> bytes:
        """A hash of all tokens up to the end of that block, which must be full."""
        if block < (shared := self.prompt_len // block_size):
            digest = self.prompt.block_hash(block, block_size)
        else:
            own = self._hashes
            while (known := shared + len(own)) <= block:
                before = own[-1] if own else self.prompt.block_hash(shared - 1, block_size)
                start = known * block_size
                own.append(
                    self.prompt.next_hash(before, start, self.tokens(start, start + block_size))
                )
            digest = own[block - shared]
        # With the long factors, the same tokens have other keys and values.
        return digest + b"long" if self.rope_offset else digest
