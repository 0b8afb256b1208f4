"""Memory for the kernels: aligned to a page, and in huge pages where the system has them."""

import mmap
from contextlib import suppress
from typing import IO

import numpy as np
from numpy.typing import NDArray


def zeros(size: int) -> NDArray[np.uint8]:
    """A page takes up memory only once it is written."""
    return _as_array(mmap.mmap(-1, size, mmap.MAP_PRIVATE))


def mapped(file: IO[bytes]) -> NDArray[np.uint8]:
    """Read-only, and shared with every other process that maps the file."""
    return _as_array(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))


def _as_array(memory: mmap.mmap) -> NDArray[np.uint8]:
    with suppress(OSError):  # The kernel may be built without them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
