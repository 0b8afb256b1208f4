"""Texts and pairs in the form that a pooling model was trained on."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from engine._errors import RequestError
from engine.models.pooling.pooler import Pooler
from engine.text.pooling_tokens import Side, SpecialTokens, plain_tokens, truncate_longest_first
from engine.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class PoolingInput:
    token_ids: list[int]
    first_pooled: int = 0
    second_segment: int | None = None
    """The position from which tokens are of the second type."""


@dataclass(frozen=True, kw_only=True)
class Texts:
    """For one request. Unless it `truncates`, an input may come out longer than the limit."""

    pooler: Pooler
    tokenizer: Tokenizer
    frame: SpecialTokens
    prompt: str
    limit: int
    truncates: bool
    side: Side

    def singles(self, texts: Iterable[str], add_special_tokens: bool) -> Iterator[PoolingInput]:
        """A text that is to get no special tokens counts as having been through a template."""
        if self._is_chat and add_special_tokens:
            yield from (self._chat({"user": text}) for text in texts)
            return
        before, after = self.frame.single if add_special_tokens else ([], [])
        budget, first = self.limit - len(before) - len(after), 0
        if self.prompt and not self.pooler.pools_prompt:
            first = len(before) + len(self.tokenizer.encode(self.prompt, False))
        for token_ids in self._tokens(self.prompt + text for text in texts):
            (kept,) = self._fitted([token_ids], budget)
            whole = before + kept + after
            yield PoolingInput(whole, min(first, len(whole) - 1))

    def pairs(
        self, queries: Sequence[str], documents: Sequence[str], as_chat: bool
    ) -> Iterator[PoolingInput]:
        """There is one query, or one for each document."""
        repeats = len(documents) // len(queries)
        pairs = zip([*queries] * repeats, documents, strict=True)
        if as_chat or self._is_chat:
            self._check_template()
            return (self._chat({"query": query, "document": text}) for query, text in pairs)
        if self.pooler.text_format == "joined":
            self.tokenizer.check_length(max(map(len, queries)))  # It is copied for each document.
            return self.singles((query + text for query, text in pairs), True)
        firsts = list(self._tokens(self.prompt + query for query in queries))
        return map(self._pair, firsts * repeats, self._tokens(documents))

    def _pair(self, first: list[int], second: list[int]) -> PoolingInput:
        before, between, after = self.frame.pair
        budget = self.limit - len(before) - len(between) - len(after)
        first, second = self._fitted([first, second], budget)
        whole = before + first + between + second + after
        return PoolingInput(whole, 0, self.frame.second_type_from(len(whole), len(second)))

    def _chat(self, texts: dict[str, str]) -> PoolingInput:
        """`texts` are by role. They are what is cut, so that the template's own tokens stay."""
        tokens = list(self._tokens(texts.values()))
        budget = sum(map(len, tokens))
        if (excess := budget - self.limit) > 0 and not self.truncates:
            return PoolingInput(list(chain(*tokens)))
        while True:
            if excess > 0:
                kept = self._fitted(tokens, budget := budget - excess)
                for role, part, whole in zip(texts, kept, tokens, strict=True):
                    if len(part) < len(whole):
                        texts[role] = self.tokenizer.decode(part, skip_special_tokens=False)
            token_ids = self.tokenizer.encode(self._rendered(texts), False)
            if (excess := len(token_ids) - self.limit) <= 0 or not self.truncates:
                return PoolingInput(token_ids)

    def _check_template(self) -> None:
        """One that was written for chats may pass over these roles, and all scores be the same."""
        pairs = ("a", "a"), ("b", "a"), ("a", "b")
        if len({self._rendered({"query": q, "document": d}) for q, d in pairs}) < len(pairs):
            raise RequestError(
                "The chat template leaves out the query or the document. "
                "Give a --chat-template that writes the messages of these two roles."
            )

    def _rendered(self, texts: dict[str, str]) -> str:
        tokenizer, structured = self.tokenizer, self.pooler.text_format == "structured_chat"
        contents = {"system": self.prompt} | texts if self.prompt else texts
        messages = []
        for role, content in contents.items():
            text = tokenizer.escape(content)
            parts = [{"type": "text", "text": text}]
            messages.append({"role": role, "content": parts if structured else text})
        variables = dict(self.pooler.template_variables) | dict(tokenizer.chat_template_kwargs)
        try:
            text = tokenizer.pretrained.apply_chat_template(messages, tokenize=False, **variables)
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError(f"The chat template refused this input: {error}") from error
        return tokenizer.with_escapes(text)

    def _tokens(self, texts: Iterable[str]) -> Iterator[list[int]]:
        return plain_tokens(self.tokenizer, texts, self.limit, self.side)

    def _fitted(self, texts: list[list[int]], budget: int) -> list[list[int]]:
        if not self.truncates:
            return texts
        if budget < len(texts):
            raise RequestError(
                f"The model's own tokens leave no room for text within {self.limit}. "
                "Raise truncate_prompt_tokens, or shorten the instruction."
            )
        return truncate_longest_first(texts, budget, self.side)

    @property
    def _is_chat(self) -> bool:
        return self.pooler.text_format in ("chat", "structured_chat")
