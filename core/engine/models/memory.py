"""Recognizes out-of-memory errors, which each library raises with its own type."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from engine._errors import ConfigError
from engine.contract import EngineError

_WORDING = re.compile(
    r"out of memory|(can't|cannot|failed to|unable to) allocate|bad_alloc|resource.exhausted",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_WORDING.search(str(error)))


@contextmanager
def allocating(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, EngineError) or not is_out_of_memory(error):
            raise
        detail = " ".join(str(error).split())[:300] or type(error).__name__
        raise ConfigError(f"There is not enough memory for {what} ({detail}). {remedy}") from error
