"""JSON in pieces, so that a long response is never all in memory and blocks no other."""

import json
from collections.abc import Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")

_MAX_EAGER_ITEMS = 16


class _HasIterator(Exception):
    pass


def _on_unknown_type(value: object) -> None:
    raise _HasIterator if isinstance(value, Iterator) else TypeError(f"{type(value)} is not JSON")


_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_on_unknown_type).encode


def lazy_array(items: Iterable[_Item], count: int) -> Iterable[_Item]:
    """An array for `json_pieces`. The items of a long one are made only as they are written."""
    return list(items) if count <= _MAX_EAGER_ITEMS else iter(items)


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


def next_chunk(pieces: Iterator[str], size: int) -> bytes:
    """The next pieces, joined. Only the last chunk is smaller than `size`."""
    taken = []
    for piece in pieces:
        taken.append(piece)
        if (size := size - len(piece)) <= 0:
            break
    return "".join(taken).encode()
