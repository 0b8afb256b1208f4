"""A prompt, which all choices of a request share."""

import hashlib
from array import array
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


class Prompt:
    def __init__(self, tokens: list[int], cache_salt: str = "") -> None:
        """Only prompts with the same salt share blocks."""
        self.tokens, self._cache_salt = tokens, cache_salt
        self._prefixes: list[bytes] = []

    @cached_property
    def distinct(self) -> frozenset[int]:
        return frozenset(self.tokens)

    @cached_property
    def distinct_ids(self) -> NDArray[np.int32]:
        return np.fromiter(self.distinct, np.int32)

    def prefix(self, block: int, block_size: int) -> bytes:
        """A digest of all tokens up to the end of that block. For block -1 it is the salt's."""
        prefixes = self._prefixes
        if not prefixes:
            prefixes.append(chain(ascii(self._cache_salt).encode(), ()))
        while (known := len(prefixes) - 1) <= block:
            start = known * block_size
            prefixes.append(chain(prefixes[-1], self.tokens[start : start + block_size]))
        return prefixes[block + 1]


def chain(before: bytes, tokens: Sequence[int]) -> bytes:
    # A collision would hand one user another's context, so the hash is a cryptographic one.
    return hashlib.sha256(before + array("i", tokens).tobytes()).digest()
