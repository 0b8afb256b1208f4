"""How one request is sampled and when it stops.

The checks do not use pydantic: its strict mode refuses numpy's integers, its lax mode takes True
and "1" for numbers, and `LLM` would be slower to import.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from numbers import Integral, Real
from typing import Any

from engine._errors import RequestError
from engine._structured import StructuredOutputsParams, parse_structured_outputs

_MAX_CHOICES = 128
_MAX_STOP_LENGTH = 1024
_MAX_BAD_WORD_LENGTH = 256
_MAX_ENTRIES = {
    "stop": 128,
    "stop_token_ids": 4096,
    "logit_bias": 4096,
    "bad_words": 1024,
    "allowed_token_ids": 500_000,
}
_NUMBER_RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (1e-6, 1e6),
}
_INTEGER_MINIMA = {"n": 1, "top_k": -1, "min_tokens": 0}
_OPTIONAL_INTEGER_MINIMA = {"max_tokens": 0, "logprobs": 0, "prompt_logprobs": 0, "seed": -(2**63)}
_BOOLEANS = ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "detokenize")


class RequestOutputKind(Enum):
    """What each result of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0
    """All the output so far."""
    DELTA = 1
    """What is new since the last result."""
    FINAL_ONLY = 2
    """There is one result, at the end."""


@dataclass(kw_only=True)
class SamplingParams:
    """The names and defaults are vLLM's. A wrong value raises `RequestError`."""

    n: int = 1
    """Completions of each prompt."""
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 or -1 is off."""
    min_p: float = 0.0
    seed: int | None = None
    """None or -1 takes a random seed."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    max_tokens: int | None = 16
    """None runs to the end of the context."""
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    """Ignores the model's own end tokens, and not `stop_token_ids`."""
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    """False gives token ids and no text."""
    logprobs: int | None = None
    """Report each generated token's logprob, and those of this many likeliest tokens."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""
    structured_outputs: StructuredOutputsParams | None = None
    allowed_token_ids: Sequence[int] | None = None
    """No other token is generated, not even an end token."""
    bad_words: Sequence[str] | None = None
    """Bans the token that would complete one of these words in the output."""
    truncate_prompt_tokens: int | None = None
    """Keeps this many tokens of the prompt's end. -1 keeps what fits beside `max_tokens`."""
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    """For `AsyncLLM`. `LLM` returns only final results."""

    def __post_init__(self) -> None:
        self._normalize()
        self._check_scalars()
        self._check_entries()
        if self.stop and not self.detokenize:
            raise RequestError("stop needs text. Use stop_token_ids, or leave detokenize on.")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})."
            )

    def _normalize(self) -> None:
        stops = [self.stop] if isinstance(self.stop, str) else _as_list("stop", self.stop)
        self.stop = [stop for stop in stops if stop != ""]  # What clients send for a blank field.
        self.stop_token_ids = _as_list("stop_token_ids", self.stop_token_ids)
        self.bad_words = _as_list("bad_words", self.bad_words)
        # A tuple, so that the copies for many requests share a long one.
        if not isinstance(self.allowed_token_ids, tuple | None):
            self.allowed_token_ids = tuple(_as_list("allowed_token_ids", self.allowed_token_ids))
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            self.structured_outputs = parse_structured_outputs(self.structured_outputs)
        if not isinstance(self.logit_bias, Mapping | None):
            raise RequestError("logit_bias must map token ids to numbers.")
        for name, limit in _MAX_ENTRIES.items():
            if len(getattr(self, name) or ()) > limit:
                raise RequestError(
                    f"{name} has more than the limit of {limit} entries. Send fewer."
                )
        biases = (self.logit_bias or {}).items()
        self.logit_bias = {_token_id(key): bias for key, bias in biases} or None
        for name in _BOOLEANS:
            if (value := getattr(self, name)) not in (True, False):
                raise RequestError(f"{name} must be true or false, not {value!r}.")
            setattr(self, name, bool(value))  # The tokenizers library refuses 0 and 1.
        if self.seed == -1:
            self.seed = None

    def _check_scalars(self) -> None:
        for name, (low, high) in _NUMBER_RANGES.items():
            _check_number(name, getattr(self, name), low, high)
        for name, minimum in _INTEGER_MINIMA.items():
            _check_integer(name, getattr(self, name), minimum)
        for name, minimum in _OPTIONAL_INTEGER_MINIMA.items():
            if (value := getattr(self, name)) is not None:
                _check_integer(name, value, minimum)
        if self.n > _MAX_CHOICES:
            raise RequestError(f"n is more than the limit of {_MAX_CHOICES}. Ask for fewer.")
        if self.truncate_prompt_tokens not in (None, -1):
            _check_integer("truncate_prompt_tokens, unless -1,", self.truncate_prompt_tokens, 1)
        if not isinstance(self.output_kind, RequestOutputKind):
            raise RequestError(
                "output_kind must be a RequestOutputKind, such as RequestOutputKind.DELTA, "
                f"not {self.output_kind!r}."
            )

    def _check_entries(self) -> None:
        for token_id in self.stop_token_ids or ():
            _check_integer("Each of stop_token_ids", token_id, 0)
        for token_id, bias in (self.logit_bias or {}).items():
            _check_integer("Each key of logit_bias", token_id, 0)
            _check_number("Each value of logit_bias", bias, -100, 100)
        if not all(_is_text(stop, _MAX_STOP_LENGTH) for stop in self.stop or ()):
            raise RequestError(f"Each of stop must be text of up to {_MAX_STOP_LENGTH} characters.")
        if not all(_is_text(word, _MAX_BAD_WORD_LENGTH) for word in self.bad_words or ()):
            raise RequestError(
                f"Each of bad_words must be text of 1 to {_MAX_BAD_WORD_LENGTH} characters."
            )
        if self.allowed_token_ids == ():
            raise RequestError("allowed_token_ids is empty. Name a token, or leave it out.")


def _token_id(key: Any) -> Any:
    """In JSON, the keys of logit_bias are strings."""
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 10 else key


def _as_list(name: str, values: object) -> list[Any]:
    if values is None:
        return []
    if not isinstance(values, list | tuple | set):
        raise RequestError(f"{name} must be a list, not {values!r}.")
    return list(values)


def _is_text(value: object, max_length: int) -> bool:
    return isinstance(value, str) and 0 < len(value) <= max_length


def _check_integer(name: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise RequestError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def _check_number(name: str, value: object, low: float, high: float) -> None:
    number = value if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not low <= number <= high:  # type: ignore[operator]
        raise RequestError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")
