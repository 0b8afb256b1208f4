"""How a check fails or is skipped."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Location(NamedTuple):
    file: str | None = None
    line: int | None = None


class Failed(Exception):
    """Without a location, the finding points at the check's `suspect`."""

    def __init__(self, expected: str, found: str, location: Location | None = None) -> None:
        super().__init__(expected, found)
        self.expected, self.found, self.location = expected, found, location


class Skipped(Exception):
    """The check does not apply to this plugin, or cannot run here. The message says why."""


def require(holds: object, expected: str, found: object, location: Location | None = None) -> None:
    if not holds:
        raise Failed(expected, str(found), location)


@contextmanager
def failure_note(note: str) -> Iterator[None]:
    """Adds a sentence to a failure, or to the plugin's own error."""
    try:
        yield
    except Failed as failure:
        failure.found += f"\n{note}"
        raise
    except Exception as error:
        error.add_note(note)
        raise
