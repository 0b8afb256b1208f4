"""JSON in pieces, so that a long answer is never in memory whole and holds up no other."""

import json
from collections.abc import Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")

_MOST_AT_ONCE = 16


class _HasIterator(Exception):
    pass


def _refuse(value: object) -> None:
    raise _HasIterator if isinstance(value, Iterator) else TypeError(f"{type(value)} is not JSON")


_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_refuse).encode


def lazily(items: Iterable[_Item], count: int) -> Iterable[_Item]:
    """An array for `json_pieces`. The items of a long one are made only as they are written."""
    return list(items) if count <= _MOST_AT_ONCE else iter(items)


def json_pieces(value: object) -> Iterator[str]:
    """An iterator anywhere in the value is written as an array."""
    try:
        yield _encode(value)
    except _HasIterator:
        if isinstance(value, dict):
            for index, (key, item) in enumerate(value.items()):
                yield f"{',' if index else '{'}{_encode(key)}:"
                yield from json_pieces(item)
            yield "}"
        else:
            assert isinstance(value, Iterable)
            yield "["
            for index, item in enumerate(value):
                yield "," if index else ""
                yield from json_pieces(item)
            yield "]"


def take(pieces: Iterator[str], size: int) -> bytes:
    """The next pieces. They are less than `size` only at the end."""
    taken = []
    for piece in pieces:
        taken.append(piece)
        if (size := size - len(piece)) <= 0:
            break
    return "".join(taken).encode()
