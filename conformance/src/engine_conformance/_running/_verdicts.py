"""How a check ends, if it does not pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Place(NamedTuple):
    file: str | None = None
    line: int | None = None


class Failed(Exception):
    """Without a place, the finding points at the part that the catalog names."""

    def __init__(self, expected: str, found: str, place: Place | None = None) -> None:
        super().__init__(expected, found)
        self.expected, self.found, self.place = expected, found, place


class Skipped(Exception):
    """The check does not apply to this plugin, or cannot run here. The message says why."""


def require(holds: object, expected: str, found: object, place: Place | None = None) -> None:
    if not holds:
        raise Failed(expected, str(found), place)


@contextmanager
def noting(circumstance: str) -> Iterator[None]:
    """Adds a sentence to a failure, or to the plugin's own error."""
    try:
        yield
    except Failed as failure:
        failure.found += f"\n{circumstance}"
        raise
    except Exception as error:
        error.add_note(circumstance)
        raise
