"""Constrained decoding: a grammar's token mask at each step, with llguidance."""

import copy
import json
import threading
import time
from collections.abc import Collection

import llguidance
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from engine._errors import RequestError
from engine._structured import StructuredOutputsParams
from engine.text.lark import Lark, quoted
from engine.text.reasoning import ReasoningStart
from engine.text.schemas import JSON_STYLE, enforceable
from engine.text.tokenizer import Tokenizer

# Ten times the defaults. An object takes four items in a row for each optional property.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=500_000)
# Masks are computed between steps, so every request waits for them. Most take about 1 ms.
_SECONDS_PER_STEP, _MIN_SECONDS_PER_TOKEN, _BURST_SECONDS = 0.02, 0.001, 0.5


class _TimeBudget:
    """The CPU time that all choices of a request together may spend on its grammar."""

    def __init__(self, choices: int) -> None:
        self._seconds_per_token = max(_SECONDS_PER_STEP / choices, _MIN_SECONDS_PER_TOKEN)
        self._left, self._choices = _BURST_SECONDS, choices

    def spend(self, seconds: float) -> None:
        self._left = min(self._left + self._seconds_per_token - seconds, _BURST_SECONDS)
        if self._left < 0:
            shared = f" for each of {self._choices} choices" if self._choices > 1 else ""
            raise _grammar_error(
                f"it takes over {self._seconds_per_token * 1000:.3g} ms a token{shared}"
            )


class Constraint:
    """The tokens that one sequence may choose next. Its answer must fit one of the matchers.

    Until its first token, `copy.copy` makes another. The matchers are copied only when needed.
    """

    def __init__(
        self,
        matchers: list[LLMatcher],
        budget: _TimeBudget,
        in_reasoning: NDArray[np.int32],
        is_reasoning: bool,
        opener: list[int],
    ) -> None:
        """`in_reasoning` is the mask during reasoning, and `opener` the tokens that start it."""
        self._matchers = self._unused = matchers
        self._budget, self._opener = budget, [] if is_reasoning else opener
        self._in_reasoning, self._is_reasoning = in_reasoning, is_reasoning
        self._masks: list[NDArray[np.uint32]] = []
        self.allowed = in_reasoning if is_reasoning else self._mask()
        """As `Adjustment.allowed`."""

    @property
    def is_complete(self) -> bool:
        is_answering = not (self._is_reasoning or self._opener)
        return is_answering and all(m.is_stopped() for m in self._matchers)

    def accept(self, token_id: int, is_reasoning: bool) -> None:
        """`is_reasoning` is the state after that token."""
        is_opening = self._opener[:1] == [token_id]
        self._opener = self._opener[1:] if is_opening else []
        if is_reasoning and (is_opening or self._is_reasoning):
            # An answer may begin as the opener does, so the matchers start again.
            self._matchers, self._opener = self._unused, []
            self.allowed, self._is_reasoning = self._in_reasoning, True
            return
        start = time.thread_time()
        if self._matchers is self._unused:
            self._matchers = [m.deep_copy() for m in self._matchers]
        if not self._is_reasoning:
            pairs = zip(self._matchers, self._masks, strict=True)
            fitting = [m for m, mask in pairs if mask[token_id // 32] >> token_id % 32 & 1]
            # If none fits and no opener is under way, keep all, so that they report the error.
            self._matchers = fitting if fitting or self._opener else self._matchers
            for matcher in self._matchers:
                matcher.consume_token(token_id)
        self.allowed, self._is_reasoning = self._mask(), False
        self._budget.spend(time.thread_time() - start)

    def _mask(self) -> NDArray[np.int32]:
        self._masks = [np.frombuffer(m.compute_bitmask(), np.uint32) for m in self._matchers]
        for matcher in self._matchers:
            _check(matcher)
        masks = self._masks or [np.zeros_like(self._in_reasoning, np.uint32)]
        either: NDArray[np.uint32] = np.bitwise_or.reduce(masks)
        for token_id in self._opener[:1]:
            either[token_id // 32] |= 1 << token_id % 32
        return either.view(np.int32)


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, sorted(end_ids)
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()

    def constraints(
        self,
        wanted: StructuredOutputsParams,
        count: int,
        thinking: ReasoningStart | None,
        alternative: str | None,
    ) -> tuple[list[Constraint], list[str]]:
        """A constraint for each choice, and the parts of the schema that are not enforced.

        `alternative` is a Lark grammar that the answer may follow instead.
        """
        schema, unenforced = {"type": "object"}, list[str]()
        if wanted.json is not None:
            schema, unenforced = enforceable(wanted.json)
        try:
            grammars = [_grammar(wanted, json.dumps(schema))]
        except Exception as error:  # Its GBNF reader raises a bare Exception.
            raise _grammar_error(str(error)) from error
        if thinking and thinking.form.answer_opener and not thinking.forces_calls:
            grammars = [self._with_prefix(thinking.form.answer_opener, grammars[0])]
        if alternative:
            grammars.append(LLMatcher.grammar_from_lark(alternative))
        vocabulary = self._indexed_vocabulary()
        matchers = [LLMatcher(vocabulary, g, log_level=0, limits=_LIMITS) for g in grammars]
        for matcher in matchers:
            _check(matcher)
        opener = self._opener(thinking.form.opener) if thinking else []
        is_open = thinking is not None and thinking.is_open
        first = Constraint(matchers, _TimeBudget(count), self._all_but_eos(), is_open, opener)
        return [copy.copy(first) for _ in range(count)], unenforced

    def _opener(self, tag: str) -> list[int]:
        """Empty if the tag begins with an ordinary token, which any answer might begin with."""
        token_ids = self._tokenizer.encode(tag, False)
        is_added = token_ids[0] in self._tokenizer.added_ids.values()
        return token_ids if is_added or len(token_ids) == 1 else []

    def _with_prefix(self, tag: str, grammar: str) -> str:
        lark = Lark(self._tokenizer)
        outer = {"lark_grammar": lark.grammar(f"{lark.tag(tag)} @answer")}
        is_json = grammar.lstrip().startswith("{")
        first, *others = json.loads(grammar)["grammars"] if is_json else [{"lark_grammar": grammar}]
        return json.dumps({"grammars": [outer, {**first, "name": "answer"}, *others]})

    def _all_but_eos(self) -> NDArray[np.int32]:
        """Reasoning is free, but may not end the output before it has its answer."""
        allowed = np.ones(-(-self._indexed_vocabulary().vocab_size // 32) * 32, np.bool_)
        allowed[self._end_ids] = False
        return np.packbits(allowed, bitorder="little").view(np.int32)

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


def _grammar(wanted: StructuredOutputsParams, schema: str) -> str:
    if wanted.regex is not None:
        return LLMatcher.grammar_from_regex(wanted.regex)
    if wanted.choice is not None:
        literals = map(quoted, wanted.choice)
        # As one lexeme, since the parser would hold an item for each alternative of a rule.
        return LLMatcher.grammar_from_lark("start: CHOICE\nCHOICE: " + " | ".join(literals))
    if wanted.grammar is not None:
        return llguidance.grammar_from("grammar", wanted.grammar)
    return LLMatcher.grammar_from_json_schema(schema, defaults=JSON_STYLE)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise _grammar_error(matcher.get_error())


def _grammar_error(cause: str) -> RequestError:
    brief = " ".join(cause.partition("<state>")[0].split())[:300]
    if "Current row has" in brief:  # Its own advice, on recursion, seldom fits.
        brief = "too many alternatives are open at one place"
    return RequestError(f"The schema or grammar cannot be followed: {brief}. Fix or simplify it.")
