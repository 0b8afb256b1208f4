"""The cache folder, and the records in it that spare a start the import of transformers."""

import hashlib
import logging
import os
import pickle
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

_MAX_RECORDS, _MAX_BYTES = 64, 256 << 20
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_root() -> Path:
    if chosen := os.environ.get("ENGINE_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "engine"


def load_record(key: str) -> Any:
    """None if there is no record, or none that is whole."""
    with suppress(OSError), (path := _folder() / key).open("rb") as file:
        # Unpickling can run code, so another user's record is not read.
        if os.fstat(file.fileno()).st_uid not in (0, os.geteuid()):
            return None
        checksum, content = file.read(_CHECKSUM_BYTES), file.read()
        if checksum == _checksum(key, content):
            with suppress(OSError):  # A read-only cache still serves.
                os.utime(path)
            return pickle.loads(content)
    return None


def store_record(key: str, record: object) -> None:
    content, folder = pickle.dumps(record), _folder()
    partial = folder / f"{key}.{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_checksum(key, content) + content)
        partial.replace(folder / key)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        logger.warning(
            "Cannot write to %s (%s), so the next start will be no faster. "
            "Set ENGINE_CACHE_DIR to a folder that can be written.",
            folder,
            error.strerror,
        )
    with suppress(OSError):  # Another process may be evicting too.
        _evict(folder)


def _evict(folder: Path) -> None:
    """The least recently used go first."""
    stats = {path: path.stat() for path in folder.iterdir()}
    total = 0
    for count, path in enumerate(sorted(stats, key=lambda p: -stats[p].st_mtime_ns), start=1):
        total += stats[path].st_size
        if count > _MAX_RECORDS or total > _MAX_BYTES:
            path.unlink()


def _folder() -> Path:
    # Beside the platforms' folders, under a name that none of them will have.
    return cache_root() / "_start"


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
