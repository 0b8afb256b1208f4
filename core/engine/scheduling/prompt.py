"""A prompt, which all choices of a request share."""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from engine.scheduling.images import PromptImages

_start = attrgetter("start")


class Adapter(Protocol):
    """A LoRA adapter, as the scheduler sees it."""

    @property
    def digest(self) -> bytes:
        """Of its content, since a name or a path can be loaded again with another."""


class Prompt:
    def __init__(
        self,
        tokens: list[int],
        cache_salt: str = "",
        images: PromptImages | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        """Only prompts with the same salt, images and adapter share blocks."""
        self.tokens, self._cache_salt = tokens, cache_salt
        self.images, self.adapter = images, adapter
        self.spans: list[range] = []
        """Runs of tokens with bidirectional attention. No chunk may begin or end within one."""
        self.image_starts: dict[int, bytes] = {}
        """Each image's digest, at the first position that depends on it."""
        self._hashes: list[bytes] = []
        for image in images.images if images else ():
            self.spans += image.bidirectional_spans
            first = min([int(image.positions[0]), *map(_start, image.bidirectional_spans)])
            self.image_starts[first] = image.digest

    @cached_property
    def distinct(self) -> frozenset[int]:
        return frozenset(self.tokens)

    @cached_property
    def distinct_ids(self) -> NDArray[np.int32]:
        return np.fromiter(self.distinct, np.int32)

    def cut_before(self, position: int) -> int:
        """The last position up to that one at which a step may end."""
        index = bisect_left(self.spans, position, key=_start) - 1
        return self.spans[index].start if index >= 0 and position in self.spans[index] else position

    def first_cut(self, start: int) -> int:
        """The first position at which a step that begins there may end."""
        index = bisect_left(self.spans, start, key=_start)
        begins_span = index < len(self.spans) and self.spans[index].start == start
        return self.spans[index].stop if begins_span else start + 1

    def next_hash(self, before: bytes, start: int, tokens: Sequence[int]) -> bytes:
        """The hash of a block that begins at `start`, from that of the block before it."""
        for offset in range(len(tokens)) if self.image_starts else ():
            if digest := self.image_starts.get(start + offset):
                before = _chain(b"image" + before + digest, [offset])
        return _chain(before, tokens)

    def block_hash(self, block: int, block_size: int) -> bytes:
        """A hash of all tokens up to the end of that block. Block -1 has salt and adapter."""
        hashes = self._hashes
        if not hashes:
            adapter = b"" if self.adapter is None else self.adapter.digest
            hashes.append(_chain(ascii(self._cache_salt).encode() + adapter, ()))
        while (known := len(hashes) - 1) <= block:
            start = known * block_size
            hashes.append(
                self.next_hash(hashes[-1], start, self.tokens[start : start + block_size])
            )
        return hashes[block + 1]


def _chain(before: bytes, tokens: Sequence[int]) -> bytes:
    # A collision would hand one user another's context, so the hash is a cryptographic one.
    return hashlib.sha256(before + array("i", tokens).tobytes()).digest()
