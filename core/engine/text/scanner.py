"""Lets a parser read a text that arrives in pieces as if it were whole.

The parser is a generator, which yields whenever it needs more text. No result depends on how the
text was cut, and nothing is read twice but the beginning of a tag.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")
Scan: TypeAlias = Generator[None, None, _Result]
Sink = Callable[[str], None]

_SPACES = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False
        self.log: list[str] | None = None
        """If set, all text that is read is appended to it."""

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self._ended = self.unread + text, 0, last

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    @property
    def at_end(self) -> bool:
        return self._ended and self._at == len(self._text)

    def peek(self, *tags: str) -> Scan[str]:
        """The longest tag that comes next, or an empty string."""
        while True:
            found = _any_of(tags, self._ended).match(self._text, self._at)
            if found and not found["begun"]:
                return found[0]
            if not found and (self._ended or self._at < len(self._text)):
                return ""
            yield

    def take(self, *tags: str) -> Scan[str]:
        tag = yield from self.peek(*tags)
        return self._read(self._at + len(tag))

    def until(self, tags: tuple[str, ...], sink: Sink) -> Scan[str]:
        """Passes on the text up to the first tag, which is returned and stays unread."""
        while True:
            found = _any_of(tags, self._ended).search(self._text, self._at)
            if text := self._read(found.start() if found else len(self._text)):
                sink(text)
            if found and not found["begun"]:
                return found[0]
            if self._ended:
                return ""
            yield

    def text_until(self, *tags: str) -> Scan[str]:
        parts: list[str] = []
        yield from self.until(tags, parts.append)
        return "".join(parts)

    def run(self, characters: re.Pattern[str], limit: int = 1 << 40) -> Scan[str]:
        """Reads characters while they match. The pattern has the form `[...]*`."""
        parts: list[str] = []
        while True:
            found = characters.match(self._text, self._at, self._at + limit)
            parts.append(self._read(found.end() if found else self._at))
            limit -= len(parts[-1])
            if self._ended or self._at < len(self._text) or not limit:
                return "".join(parts)
            yield

    def spaces(self) -> Scan[str]:
        return self.run(_SPACES)

    def lines(self, tag: str) -> Scan[bool]:
        """Reads each line of the tag after any whitespace. Returns whether all were there."""
        for line in lines_of(tag):
            yield from self.spaces()
            if not (yield from self.take(line)):
                return False
        return True

    def _read(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self.log is not None:
            self.log.append(text)
        return text


def lines_of(*tags: str) -> tuple[str, ...]:
    return tuple(line.strip() for tag in tags for line in tag.split("\n") if line.strip())


@cache  # Tags come from formats, never from a request.
def _any_of(tags: tuple[str, ...], ended: bool) -> re.Pattern[str]:
    """Its group `begun` is what may be the beginning of a tag, at the end of the text so far."""
    whole = sorted(filter(None, tags), key=len, reverse=True)
    begun = [] if ended else sorted({tag[:n] for tag in whole for n in range(1, len(tag))})
    firsts, wholes, beginnings = (
        "|".join(map(re.escape, texts)) or "(?!)"
        for texts in (sorted({tag[0] for tag in whole}), whole, begun)
    )
    return re.compile(rf"(?={firsts})(?:(?P<begun>{beginnings})\Z|{wholes})")
