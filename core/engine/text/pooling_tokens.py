"""Tokenizes texts and pairs for a pooling model, in batches, and truncates as transformers does."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from tokenizers import Encoding, normalizers

from engine._errors import RequestError
from engine.text.tokenizer import Tokenizer
from engine.text.truncation import MAX_BOUNDARY_TOKENS

Side = Literal["left", "right"]
"""The end that is cut off."""
_TYPICAL_CHARACTERS_PER_TOKEN, _MAX_CHARACTERS_PER_TOKEN = 6, 64
# A tokenizer takes some 150 bytes of memory for each character that it is given at once.
_BATCH_CHARACTERS = 1 << 18


class SpecialTokens:
    """The special tokens that a tokenizer puts around a text, and around a pair."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.single = _around(tokenizer.backend.encode("a"))
        self.pair = _around(pair := tokenizer.backend.encode("a", "a"))
        of_second_type = pair.type_ids.count(1)
        self._second_specials = (
            of_second_type - pair.sequence_ids.count(1) if of_second_type else None
        )

    def second_type_from(self, length: int, second: int) -> int | None:
        """Where token type 1 begins in a pair, given its length and its second text's."""
        return None if self._second_specials is None else length - second - self._second_specials


def _around(encoding: Encoding) -> list[list[int]]:
    """The tokens before each text, and those after the last."""
    gaps: list[list[int]] = [[]]
    texts = 0
    for token_id, text in zip(encoding.ids, encoding.sequence_ids, strict=True):
        if text is None:
            gaps[-1].append(token_id)
        elif text == texts:
            gaps.append([])
            texts += 1
    return gaps


def lower_case(tokenizer: Tokenizer) -> None:
    steps = [normalizers.Lowercase(), tokenizer.backend.normalizer]
    tokenizer.backend.normalizer = normalizers.Sequence([s for s in steps if s is not None])


def plain_tokens(
    tokenizer: Tokenizer, texts: Iterable[str], limit: int, side: Side
) -> Iterator[list[int]]:
    """Without special tokens. A long text is tokenized only until it has over `limit` tokens."""
    enough = limit + MAX_BOUNDARY_TOKENS
    size = enough * _TYPICAL_CHARACTERS_PER_TOKEN
    for batch in _batches(texts):
        parts = [_kept(text, size, side) for text in batch]
        for text, token_ids in zip(batch, _encoded(tokenizer, parts), strict=True):
            read = size
            while read < len(text) and len(token_ids) <= enough:
                if read > max(_BATCH_CHARACTERS, limit * _MAX_CHARACTERS_PER_TOKEN):
                    raise RequestError(
                        f"An input has {len(text):,} characters, which make hardly any tokens. "
                        "Shorten it, or remove its runs of white space."
                    )
                read *= 2
                (token_ids,) = _encoded(tokenizer, [_kept(text, read, side)])
            yield token_ids


def truncate(token_ids: list[int], length: int, side: Side) -> list[int]:
    return token_ids[:length] if side == "right" else token_ids[max(0, len(token_ids) - length) :]


def truncate_longest_first(texts: Sequence[list[int]], budget: int, side: Side) -> list[list[int]]:
    """One text or a pair, within `budget` tokens. The longer one is truncated first."""
    if len(texts) == 1:
        return [truncate(texts[0], budget, side)]
    first, second = texts
    shorter = min(len(first), len(second), budget // 2)
    length = budget - shorter if len(first) > len(second) else shorter
    return [truncate(first, length, side), truncate(second, budget - length, side)]


def _kept(text: str, characters: int, side: Side) -> str:
    return text[:characters] if side == "right" else text[-characters:]


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, total = [], 0
    for text in texts:
        batch.append(text)
        if (total := total + len(text)) > _BATCH_CHARACTERS:
            yield batch
            batch, total = [], 0
    yield batch


def _encoded(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError as error:
        raise RequestError("An input is not valid Unicode. Send it as UTF-8.") from error
    encodings = tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)
    return [encoding.ids for encoding in encodings]
