"""A plan and its packed weights, as one file: whole or absent, checked before use, and few.

The file holds the weights, the plan as JSON, and then two 64-bit words: where the plan starts, and
a checksum of all before it.
"""

import json
import logging
import os
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from engine_native import _memory
from engine_native._lowering import Plan

Entry = tuple[Plan, NDArray[np.uint8]]
Writer = Callable[[IO[bytes]], Plan]
"""Writes the weights, and returns their plan."""

_log = logging.getLogger("engine.native")
_FILE = "model.native"
# Each entry holds a model's weights.
_KEPT_ENTRIES = 4
_WORD = 8
_WORDS_IN_A_SUM = 512


def load(cache_dir: Path) -> Entry | None:
    path = cache_dir / _FILE
    try:
        with path.open("rb") as file:
            content = _memory.mapped(file)
        words = content.view(np.uint64)
        if len(words) < 2 or _checksum(words[:-1]) != words[-1]:
            raise ValueError("it is damaged")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        _log.warning("Packing the weights again, since %s is unusable: %s", path, error)
        return None
    # Notes the use, for pruning. A read-only cache serves all the same.
    with suppress(OSError):
        os.utime(path)
    return _entry(content)


def save(cache_dir: Path, write: Writer) -> Entry:
    """Where the folder cannot be written, the entry lives in memory."""
    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # Another process may be pruning too.
            _prune(cache_dir.parent)
        descriptor, draft = tempfile.mkstemp(prefix=_FILE, dir=cache_dir)
        try:
            entry = _fill(descriptor, write)
            # The entry is mapped, so it serves even if another process has pruned its draft.
            with suppress(FileNotFoundError):
                os.replace(draft, cache_dir / _FILE)
            return entry
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        _log.warning("The weights are not cached, since %s cannot be written: %s", cache_dir, error)
    return _fill(os.memfd_create(_FILE), write)


def _fill(descriptor: int, write: Writer) -> Entry:
    with open(descriptor, "w+b") as file:
        plan = json.dumps(write(file)).encode()
        start = file.tell()
        file.write(plan + b" " * (-(start + len(plan)) % _WORD))
        file.write(np.uint64(start).tobytes())
        file.flush()
        file.write(np.uint64(_checksum(_memory.mapped(file).view(np.uint64))).tobytes())
        file.flush()
        return _entry(_memory.mapped(file))


def _entry(content: NDArray[np.uint8]) -> Entry:
    start = int(content.view(np.uint64)[-2])
    return json.loads(content[start : -2 * _WORD].tobytes()), content[:start]


def _checksum(words: NDArray[np.uint64]) -> int:
    """A CRC of each page's sum, which takes no longer than reading the file."""
    return zlib.crc32(np.add.reduceat(words, np.arange(0, len(words), _WORDS_IN_A_SUM)).data)


def _prune(root: Path) -> None:
    """Makes room for one more entry. The drafts of killed processes count as entries."""
    files = sorted(root.glob(f"*/{_FILE}*"), key=lambda path: path.stat().st_mtime_ns)
    for path in files[: 1 - _KEPT_ENTRIES]:
        path.unlink()
        with suppress(OSError):
            path.parent.rmdir()
