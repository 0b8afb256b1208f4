"""Checks what is to be embedded, classified or scored, and makes the model's inputs of it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, starmap
from numbers import Integral
from typing import Any

from engine._errors import RequestError
from engine.models.pooling.pooler import Pooler, Vectors, apply
from engine.runtime.pooling.texts import PoolingInput as PoolingInput
from engine.runtime.pooling.texts import Texts
from engine.text.pooling_tokens import Side, SpecialTokens, lower_case, truncate
from engine.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class PoolingOptions:
    dimensions: int | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    """-1 is as many as fit."""
    truncation_side: Side | None = None
    add_special_tokens: bool = True
    prompt_name: str | None = None
    """One of the model's prompts, to put before each text or query."""
    instruction: str | None = None
    """Such a prompt itself."""


@dataclass(frozen=True)
class PoolingJob:
    inputs: list[PoolingInput]
    results: Callable[[Vectors], Vectors]
    """From the pooled row of each input to `[N, size]`, or to N scores."""
    pairs: Sequence[tuple[int, int]] = ()
    """Where a score is a cosine: the two inputs of each."""

    def token_ids(self, index: int) -> list[int]:
        """Those that went into this result."""
        used = self.pairs[index] if self.pairs else (index,)
        return [token_id for item in used for token_id in self.inputs[item].token_ids]


class PoolingInputs:
    max_model_len: int

    def __init__(
        self,
        pooler: Pooler,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        has_score_template: bool = False,
    ) -> None:
        """With `has_score_template`, a cross-encoder's pairs go through the chat template."""
        self.pooler, self._optional_tokenizer, self._vocab_size = pooler, tokenizer, vocab_size
        self._has_score_template = has_score_template
        if tokenizer:
            if pooler.lower_case:
                lower_case(tokenizer)
            self._frame = SpecialTokens(tokenizer)

    def embed(self, prompts: Sequence[Any], options: PoolingOptions) -> PoolingJob:
        if self.pooler.task != "embed":
            raise RequestError(
                "This model is a classifier or a reranker, and gives no embeddings. "
                "Score or classify with it, or start it with --convert embed."
            )
        return self._each(prompts, options)

    def classify(self, prompts: Sequence[Any], options: PoolingOptions) -> PoolingJob:
        if self.pooler.task != "classify":
            raise RequestError(
                "This model gives embeddings, and has no classes. Embed or score with it."
            )
        return self._each(prompts, options)

    def score(
        self, queries: Sequence[Any], documents: Sequence[Any], options: PoolingOptions
    ) -> PoolingJob:
        """One query with each document, or each query with its own."""
        self._check(options)
        if not documents or len(queries) not in (1, len(documents)):
            raise RequestError(
                f"There are {len(queries)} queries and {len(documents)} documents. "
                "Send at least one document, and one query or one for each."
            )
        if self.pooler.task == "embed":
            return self._cosines(queries, documents, options)
        if self.pooler.size != 1:
            raise RequestError(
                f"This model has {self.pooler.size} labels, and a score needs one. "
                "Classify with it, or use a reranker."
            )
        if not all(isinstance(text, str) for text in chain(queries, documents)):
            raise RequestError("A reranker takes texts. Send each query and document as a string.")
        texts, finish = self._texts(options, self._prompt(options)), self._finish(options)
        pairs = texts.pairs(queries, documents, self._has_score_template)
        return PoolingJob(list(starmap(self._checked, enumerate(pairs))), lambda x: finish(x)[:, 0])

    def _each(self, prompts: Sequence[Any], options: PoolingOptions) -> PoolingJob:
        self._check(options)
        return PoolingJob(
            self._inputs(prompts, self._prompt(options), options), self._finish(options)
        )

    def _cosines(
        self, queries: Sequence[Any], documents: Sequence[Any], options: PoolingOptions
    ) -> PoolingJob:
        inputs = self._inputs(queries, self._prompt(options), options)
        inputs += self._inputs(documents, self.pooler.default_prompt, options)
        count, finish = len(queries), self._finish(options)

        def results(vectors: Vectors) -> Vectors:
            units = apply("normalize", finish(vectors))
            cosines: Vectors = (units[:count] * units[count:]).sum(-1)
            return cosines

        return PoolingJob(inputs, results, [(i % count, count + i) for i in range(len(documents))])

    def _finish(self, options: PoolingOptions) -> Callable[[Vectors], Vectors]:
        return partial(
            self.pooler.finish, dimensions=options.dimensions, use_activation=options.use_activation
        )

    def _inputs(
        self, prompts: Sequence[Any], prompt: str, options: PoolingOptions
    ) -> list[PoolingInput]:
        is_asked = prompt and (options.prompt_name or options.instruction)
        if is_asked and not all(isinstance(given, str) for given in prompts):
            raise RequestError(
                "prompt_name and instruction go before texts. Send texts, or leave them out."
            )
        texts: Iterator[PoolingInput] = iter(())
        if strings := [given for given in prompts if isinstance(given, str)]:
            texts = self._texts(options, prompt).singles(strings, options.add_special_tokens)
        return [
            self._checked(
                index, next(texts) if isinstance(given, str) else self._ids(given, options)
            )
            for index, given in enumerate(prompts)
        ]

    def _ids(self, given: Any, options: PoolingOptions) -> PoolingInput:
        if not isinstance(given, Iterable) or isinstance(given, bytes | dict):
            raise RequestError(f"An input is {given!r:.100}. Send a text, or a list of token ids.")
        token_ids = list(given)
        if options.truncate_prompt_tokens:
            token_ids = truncate(
                token_ids, self._limit(options), options.truncation_side or "right"
            )
        if len(token_ids) <= self.max_model_len and set(map(type, token_ids)) != {int}:
            for item in token_ids:
                if isinstance(item, bool) or not isinstance(item, Integral):
                    raise RequestError(f"An input has {item!r:.100} as a token id. Use integers.")
            token_ids = list(map(int, token_ids))
        return PoolingInput(token_ids)

    def _checked(self, index: int, item: PoolingInput) -> PoolingInput:
        token_ids = item.token_ids
        if not token_ids:
            raise RequestError(f"Input {index} is empty. Send at least one token.")
        if len(token_ids) > self.max_model_len:
            raise RequestError(
                # Clients such as litellm know this error by its first words.
                f"This model's maximum context length is {self.max_model_len} tokens, but input "
                f"{index} has at least {len(token_ids)}. Shorten it, or set "
                "truncate_prompt_tokens to -1."
            )
        for token_id in min(token_ids), max(token_ids):
            if not 0 <= token_id < self._vocab_size:
                raise RequestError(
                    f"Input {index} has {token_id}, which is no token id of this model. "
                    f"Use integers from 0 to {self._vocab_size - 1}."
                )
        while len(token_ids) > 1 and token_ids[-1] == self.pooler.pad_id:
            token_ids.pop()
        return item

    def _prompt(self, options: PoolingOptions) -> str:
        name, prompts = options.prompt_name, dict(self.pooler.prompts)
        if name is None:
            given = options.instruction
            return self.pooler.default_prompt if given is None else given
        if options.instruction is not None:
            raise RequestError("prompt_name and instruction both give a prompt. Leave one out.")
        if name not in prompts:
            others = f", or use one of: {', '.join(prompts)}" if prompts else ""
            raise RequestError(f"This model has no prompt named {name!r:.100}. Drop it{others}.")
        return prompts[name]

    def _check(self, options: PoolingOptions) -> None:
        if options.dimensions is not None and self.pooler.task != "embed":
            raise RequestError("dimensions is for embeddings. Leave it out.")
        if not _is_within(options.dimensions, self.pooler.size):
            raise RequestError(f"dimensions must be an integer from 1 to {self.pooler.size}.")
        asked = options.truncate_prompt_tokens
        if asked != -1 and not _is_within(asked, self.max_model_len):
            raise RequestError(
                f"truncate_prompt_tokens must be an integer from 1 to {self.max_model_len}, "
                "or -1 for as many as fit."
            )
        if options.truncation_side not in (None, "left", "right"):
            raise RequestError("truncation_side must be left or right.")

    def _texts(self, options: PoolingOptions, prompt: str) -> Texts:
        if self._optional_tokenizer is None:
            raise RequestError(
                "Text needs a tokenizer. Use token ids, or start without --skip-tokenizer-init."
            )
        self._optional_tokenizer.check_length(len(prompt))
        return Texts(
            pooler=self.pooler,
            tokenizer=self._optional_tokenizer,
            frame=self._frame,
            prompt=prompt,
            limit=self._limit(options),
            truncates=options.truncate_prompt_tokens is not None,
            side=options.truncation_side or "right",
        )

    def _limit(self, options: PoolingOptions) -> int:
        asked = options.truncate_prompt_tokens
        return self.max_model_len if asked is None or asked == -1 else int(asked)


def _is_within(value: Any, limit: int) -> bool:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    return value is None or (is_integer and 1 <= value <= limit)
