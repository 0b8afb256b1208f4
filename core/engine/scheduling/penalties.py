"""A sequence's changes to its logits, kept up to date a token at a time."""

import math
from array import array
from collections import Counter
from collections.abc import Set

import numpy as np
from numpy.typing import NDArray

from engine._params import SamplingParams
from engine.contract import Adjustment
from engine.scheduling.prompt import Prompt


class Penalties:
    """The three penalties, `logit_bias` and `min_tokens`. A step only copies their arrays."""

    def __init__(self, params: SamplingParams, prompt: Prompt, stop_ids: Set[int]) -> None:
        self._params, self._prompt = params, prompt
        self._logit_bias = params.logit_bias or {}
        self._bias_ids = array("i", self._logit_bias)
        self._bias = array("f", self._logit_bias.values())
        self._indices = {token: index for index, token in enumerate(self._bias_ids)}
        stops = stop_ids if params.min_tokens else ()
        self._stop_indices = np.array([self._index(token) for token in stops], np.intp)
        self._counts: Counter[int] = Counter()
        self._new_ids = array("i")
        self._counts_tokens = bool(params.presence_penalty or params.frequency_penalty)

    def count(self, token: int) -> None:
        params = self._params
        self._counts[token] = count = self._counts[token] + 1
        if self._counts_tokens:
            penalty = params.presence_penalty + params.frequency_penalty * count
            self._bias[self._index(token)] = self._logit_bias.get(token, 0) - penalty
        if params.repetition_penalty != 1 and count == 1 and token not in self._prompt.distinct:
            self._new_ids.append(token)

    def adjustment(
        self, row: int, generated: int, allowed: NDArray[np.int32] | None
    ) -> Adjustment | None:
        """For the row that follows `generated` tokens of output. None if it changes nothing."""
        params = self._params
        too_short, repeats = generated < params.min_tokens, params.repetition_penalty != 1
        if allowed is None and not (
            too_short or repeats or self._counts_tokens or self._logit_bias
        ):
            return None
        bias, repeated_ids = np.array(self._bias, np.float32), np.array(self._new_ids, np.int32)
        if too_short:
            bias[self._stop_indices] = -math.inf
        if repeats:
            repeated_ids = np.concatenate([self._prompt.distinct_ids, repeated_ids])
        return Adjustment(
            row=row,
            repeated_ids=repeated_ids,
            repetition_penalty=params.repetition_penalty,
            bias_ids=np.array(self._bias_ids, np.int32),
            bias=bias,
            allowed=allowed,
        )

    def _index(self, token: int) -> int:
        if token not in self._indices:
            self._indices[token] = len(self._bias)
            self._bias_ids.append(token)
            self._bias.append(0)
        return self._indices[token]
