"""One choice of one request, as the scheduler sees it."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine._outputs import FinishReason
from engine._params import SamplingParams
from engine.scheduling.drafts import Drafter


@dataclass(eq=False, kw_only=True, slots=True)
class Sequence:
    tokens: list[int]
    """The prompt, and then the output so far."""
    params: SamplingParams
    max_tokens: int
    stop_ids: Set[int]
    seed: int
    cache_salt: str = ""
    """Only sequences with the same salt share blocks."""
    allowed: NDArray[np.int32] | None = None
    """With structured output: the mask for the next token, which its owner keeps up to date."""

    prompt_len: int = field(init=False)
    output_counts: Counter[int] = field(default_factory=Counter)
    finish_reason: FinishReason | None = None
    cached_tokens: int | None = None
    """What the prefix cache supplied when it was first admitted."""

    drafter: Drafter | None = None

    # These run ahead of `tokens`: they count the steps in flight as done.
    blocks: list[int] = field(default_factory=list)
    computed: int = 0
    """Positions whose keys and values are in `blocks`."""
    published: int = 0
    """Leading blocks that were offered to the prefix cache."""
    scored: int = 0
    """Positions whose logits were used to score the next token of the prompt."""
    awaited: int = 0
    """Tokens that steps in flight will yield."""
    awaited_row: int = -1
    """The row, in its step, of the last of those."""
    steps_in_flight: int = 0

    _prefixes: list[bytes] = field(default_factory=list)
    _distinct: "array[int]" = field(default_factory=lambda: array("i"))

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)
        if self.params.repetition_penalty != 1:
            self._distinct.extend(set(self.tokens))

    @property
    def repeated_ids(self) -> NDArray[np.int32]:
        """With a repetition penalty: each token that the prompt or the output has, once."""
        return np.array(self._distinct, np.int32)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.awaited

    @property
    def uncomputed(self) -> int:
        """Tokens still to run before the next can be sampled; 0 once the last is awaited."""
        if self.length - self.prompt_len >= max(self.max_tokens, 1):
            return 0
        return self.length - self.computed

    @property
    def is_scoring(self) -> bool:
        return self.params.prompt_logprobs is not None and self.scored < self.prompt_len - 1

    @property
    def needs_last_token(self) -> bool:
        """Whether sampling depends on the previous token, so that steps cannot overlap."""
        params = self.params
        penalized = params.presence_penalty or params.frequency_penalty
        return bool(penalized or params.repetition_penalty != 1 or params.structured_outputs)

    def append(self, token: int) -> None:
        if self.params.repetition_penalty != 1 and token not in self.repeated_ids:
            self._distinct.append(token)
        self.tokens.append(token)
        self.output_counts[token] += 1
        if token in self.stop_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) - self.prompt_len == self.max_tokens:
            self.finish_reason = "length"

    def prefixes(self, blocks: int, block_size: int) -> list[bytes]:
        """For each of the first full blocks, a digest of all tokens up to its end."""
        while (known := len(self._prefixes)) < blocks:
            before = self._prefixes[-1] if known else _digest(ascii(self.cache_salt).encode())
            tokens = self.tokens[known * block_size : (known + 1) * block_size]
            self._prefixes.append(_digest(before + array("i", tokens).tobytes()))
        return self._prefixes[:blocks]


def _digest(data: bytes) -> bytes:
    # A collision would hand one user another's context, so the hash is a cryptographic one.
    return hashlib.sha256(data).digest()
