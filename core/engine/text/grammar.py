"""Holds an output to a grammar, token by token, with llguidance."""

import copy
import json
import threading
import time
from collections.abc import Collection, Mapping
from typing import Any

import llguidance
import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from engine._errors import RequestError
from engine._structured import StructuredOutputsParams
from engine.text.reasoning import CLOSE, OPEN, Thinking
from engine.text.tokenizer import Tokenizer

# Given free whitespace, a model that is at a loss writes it until it runs out of tokens.
JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,  # As anyOf. pydantic writes its tagged unions with oneOf.
}
# Masks are computed between steps, so every request waits for them. Most take about 1 ms.
_SECONDS_A_STEP, _LEAST_SECONDS_A_TOKEN, _SECONDS_SAVED_UP = 0.02, 0.001, 0.5


class _TimeBudget:
    """The CPU time that all choices of a request together may spend on its grammar."""

    def __init__(self, choices: int) -> None:
        self._seconds_a_token = max(_SECONDS_A_STEP / choices, _LEAST_SECONDS_A_TOKEN)
        self._left, self._choices = _SECONDS_SAVED_UP, choices

    def spend(self, seconds: float) -> None:
        self._left = min(self._left + self._seconds_a_token - seconds, _SECONDS_SAVED_UP)
        if self._left < 0:
            shared = f" for each of {self._choices} choices" if self._choices > 1 else ""
            raise _refusal(f"it takes over {self._seconds_a_token * 1000:.3g} ms a token{shared}")


class Constraint:
    """The tokens that one sequence may choose next. Its reasoning, if any, is left free.

    Until its first token, `copy.copy` makes another. The matcher is copied only when it is needed.
    """

    def __init__(
        self, matcher: LLMatcher, tokenizer: Tokenizer, thinking: Thinking, budget: _TimeBudget
    ) -> None:
        self._matcher, self._tokenizer = matcher, tokenizer
        self._thought = "" if thinking is Thinking.OPEN else None
        self._opener = None
        self._budget, self._shares_matcher = budget, True
        self.allowed = None if thinking is Thinking.OPEN else self._mask()
        """As `Adjustment.allowed`."""
        opener = tokenizer.encode(OPEN, add_special_tokens=False)
        if thinking is Thinking.POSSIBLE and self.allowed is not None and len(opener) == 1:
            (self._opener,) = opener
            self.allowed.view(np.uint32)[self._opener // 32] |= 1 << self._opener % 32

    @property
    def is_complete(self) -> bool:
        return self.allowed is not None and self._matcher.is_stopped()

    def accept(self, token_id: int) -> None:
        opener, self._opener = self._opener, None
        if token_id == opener:
            self._thought, self.allowed = "", None
            return
        start = time.thread_time()
        if self._shares_matcher:
            self._matcher, self._shares_matcher = self._matcher.deep_copy(), False
        if self._thought is None:
            self._matcher.consume_token(token_id)
        else:
            self._thought = self._thought[-len(CLOSE) :] + self._tokenizer.token_text(token_id)
            if CLOSE not in self._thought:
                return
            self._thought = None
        self.allowed = self._mask()
        self._budget.spend(time.thread_time() - start)

    def _mask(self) -> NDArray[np.int32]:
        mask = self._matcher.compute_bitmask()
        _check(self._matcher)
        return np.frombuffer(mask, np.int32).copy()


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, sorted(end_ids)
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()

    def constraints(
        self, wanted: StructuredOutputsParams, count: int, thinking: Thinking
    ) -> list[Constraint]:
        try:
            grammar = _grammar(wanted)
        except Exception as error:  # Its GBNF reader raises a bare Exception.
            raise _refusal(str(error)) from error
        matcher = LLMatcher(self._indexed_vocabulary(), grammar, log_level=0)
        _check(matcher)
        first = Constraint(matcher, self._tokenizer, thinking, _TimeBudget(count))
        return [copy.copy(first) for _ in range(count)]

    def _indexed_vocabulary(self) -> LLTokenizer:
        # This takes about a second, so it waits for the first request that needs it.
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = self._index()
            return self._vocabulary

    def _index(self) -> LLTokenizer:
        backend = self._tokenizer.backend
        size = max(self._vocab_size, backend.get_vocab_size())
        try:
            return LLTokenizer(backend.to_str(), n_vocab=size, eos_token=self._end_ids or None)
        except ValueError as error:
            raise RequestError(f"This tokenizer cannot do structured output: {error}") from error


def _grammar(wanted: StructuredOutputsParams) -> str:
    if wanted.regex is not None:
        return LLMatcher.grammar_from_regex(wanted.regex)
    if wanted.choice is not None:
        literals = (json.dumps(choice, ensure_ascii=False) for choice in wanted.choice)
        return LLMatcher.grammar_from_lark("start: " + " | ".join(literals))
    if wanted.grammar is not None:
        return llguidance.grammar_from("grammar", wanted.grammar)
    schema = {"type": "object"} if wanted.json is None else wanted.json
    text = json.dumps(schema) if isinstance(schema, Mapping) else schema
    return LLMatcher.grammar_from_json_schema(text, defaults=JSON_STYLE)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise _refusal(matcher.get_error())


def _refusal(cause: str) -> RequestError:
    brief = " ".join(cause.partition("<state>")[0].split())[:300]
    return RequestError(f"The schema or grammar cannot be followed: {brief}. Mend or simplify it.")
