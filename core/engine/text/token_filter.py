"""`allowed_token_ids` and `bad_words`, as a mask of the tokens that may come next."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine._errors import RequestError
from engine.text.tokenizer import Tokenizer

_MAX_BAD_WORD_TOKENS = 16_384


@dataclass(slots=True)
class _Suffix:
    """A node of a trie that is read from the output's last token backwards."""

    banned: list[int] = field(default_factory=list)
    """The tokens that would complete a bad word after this suffix."""
    longer: dict[int, "_Suffix"] = field(default_factory=dict)


class TokenFilter:
    """It has no state of its own, so requests may share one."""

    def __init__(
        self,
        vocab_size: int,
        allowed_ids: Sequence[int] | None,
        bad_words: Iterable[Sequence[int]],
    ) -> None:
        self._root = _Suffix()
        for *before, last in bad_words:
            if last < vocab_size:  # A tokenizer may have tokens that its model lacks.
                node = self._root
                for token in reversed(before):
                    node = node.longer.setdefault(token, _Suffix())
                node.banned.append(last)
        allowed = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
        allowed[slice(vocab_size) if allowed_ids is None else list(allowed_ids)] = True
        allowed[self._root.banned] = False
        self._always = np.packbits(allowed, bitorder="little").view(np.int32)

    def allowed(
        self, output: Sequence[int], grammar: NDArray[np.int32] | None, too_early: Set[int]
    ) -> NDArray[np.int32]:
        """As `Adjustment.allowed`. `too_early` are the tokens that `min_tokens` still bans."""
        mask = self._always if grammar is None else self._always & grammar[: len(self._always)]
        if banned := self._banned_after(output):
            ids, mask = np.array(banned, np.int32), mask.copy()
            np.bitwise_and.at(mask, ids // 32, ~(np.int32(1) << ids % 32))
        left = int(np.bitwise_count(mask.view(np.uint32)).sum())
        if left <= len(too_early) and left == sum(mask[t // 32] >> t % 32 & 1 for t in too_early):
            raise RequestError(
                f"No token is allowed after {len(output)} tokens of output. Loosen one of "
                "allowed_token_ids, bad_words, min_tokens and the structured output."
            )
        return mask

    def _banned_after(self, output: Sequence[int]) -> list[int]:
        banned, node = list[int](), self._root
        for token in reversed(output):
            if token not in node.longer:
                break
            node = node.longer[token]
            banned += node.banned
        return banned


def bad_word_tokens(tokenizer: Tokenizer, words: Iterable[str]) -> list[list[int]]:
    """Each word's tokens at the start of a text, and after a space."""
    spellings, count = [], 0
    for word in words:
        bare = word.lstrip()
        for text in (bare, f" {bare}") if bare else (word,):
            if not (token_ids := tokenizer.encode(text, False)):
                raise RequestError(f"bad_words has {word!r}, which has no tokens. Leave it out.")
            spellings.append(token_ids)
            if (count := count + len(token_ids)) > _MAX_BAD_WORD_TOKENS:
                raise RequestError(
                    f"bad_words has more than the limit of {_MAX_BAD_WORD_TOKENS} tokens, where "
                    "each word counts with a space before it and without. Send fewer."
                )
    return spellings
