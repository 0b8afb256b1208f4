"""The compile cache: a file for each model, with atomic writes, a checksum and LRU eviction.

The file holds the weights, the plan as JSON, and then two 64-bit words: where the plan starts, and
a checksum of all before it.
"""

import fcntl
import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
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
# What is kept beside a new entry.
_OLDER_ENTRIES, _OLDER_BYTES = 3, 64 << 30
_WORD = 8
_WORDS_PER_PAGE = 512


def load_or_create(cache_dir: Path, write: Writer) -> Entry:
    """Where the folder cannot be written, the entry lives in memory."""
    path = cache_dir / _FILE
    if entry := load(path):
        return entry
    try:
        cache_dir.parent.mkdir(parents=True, exist_ok=True)
        with _locked(cache_dir.parent):
            # Replicas that start together then share the first one's file, on disk and in memory.
            return load(path, quiet=True) or _create(path, write)
    except OSError as error:
        _log.warning("The weights are not cached, since %s cannot be written: %s", cache_dir, error)
    with open(os.memfd_create(_FILE), "w+b") as file:
        plan, weights = _fill(file, write)
    plan["is_in_memory"] = True
    return plan, weights


def load(path: Path, quiet: bool = False) -> Entry | None:
    try:
        with path.open("rb") as file:
            content = _memory.mapped(file)
        words = content.view(np.uint64)
        if len(words) < 2 or _checksum(words[:-1]) != words[-1]:
            raise ValueError("it is damaged")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        if not quiet:
            _log.warning("Packing the weights again, since %s is unusable: %s", path, error)
        return None
    # Marks it as recently used. A read-only cache still works.
    with suppress(OSError):
        os.utime(path)
    return _entry(content)


@contextmanager
def _locked(root: Path) -> Iterator[None]:
    """One process packs at a time. It uses every core anyway."""
    with (root / "lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _log.info("Waiting for another process, which is packing weights into %s.", root)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _create(path: Path, write: Writer) -> Entry:
    root = path.parents[1]
    _prune(root)
    # A fixed name, so that the next start replaces what a killed process left.
    partial = root / "partial"
    partial.unlink(missing_ok=True)
    try:
        with partial.open("w+b") as file:
            entry = _fill(file, write)
        path.parent.mkdir(exist_ok=True)
        partial.replace(path)
        return entry
    finally:
        partial.unlink(missing_ok=True)


def _fill(file: IO[bytes], write: Writer) -> Entry:
    plan = json.dumps(write(file)).encode()
    start = file.tell()
    file.write(plan + b" " * (-(start + len(plan)) % _WORD))
    file.write(np.array([start, 0], np.uint64).tobytes())
    file.flush()
    # As in `load`, summing this mapping makes it resident, so that a container's limit counts it.
    content = _memory.mapped(file)
    file.seek(-_WORD, os.SEEK_END)
    file.write(np.uint64(_checksum(content.view(np.uint64)[:-1])).tobytes())
    file.flush()
    return _entry(content)


def _entry(content: NDArray[np.uint8]) -> Entry:
    start = int(content.view(np.uint64)[-2])
    return json.loads(content[start : -2 * _WORD].tobytes()), content[:start]


def _checksum(words: NDArray[np.uint64]) -> int:
    """A CRC of each page's sum, which takes no longer than reading the file."""
    return zlib.crc32(np.add.reduceat(words, np.arange(0, len(words), _WORDS_PER_PAGE)).data)


def _prune(root: Path) -> None:
    """Keeps the most recently used entries. A process that has mapped another is not disturbed."""
    newest = sorted(root.glob(f"*/{_FILE}"), key=lambda path: -path.stat().st_mtime_ns)
    sizes = accumulate(path.stat().st_size for path in newest[:_OLDER_ENTRIES])
    for path in newest[sum(size <= _OLDER_BYTES for size in sizes) :]:
        shutil.rmtree(path.parent, ignore_errors=True)
