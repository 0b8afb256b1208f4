"""The tensors of a safetensors file as mapped arrays, of which any part can be read cheaply."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.models.checkpoints.codes import FLOAT_VALUES

# Floats that numpy lacks are read as their bits.
_NUMPY_TYPES = {
    "F32": "f4",
    "F16": "f2",
    "BF16": "u2",
    "F8_E4M3": "u1",
    "F8_E8M0": "u1",
    "U8": "u1",
    "I8": "i1",
    "I32": "i4",
    "I64": "i8",
}


@dataclass(frozen=True, kw_only=True)
class RawTensor:
    path: Path
    name: str
    dtype: str
    """As safetensors spells it."""
    shape: tuple[int, ...]
    offset: int
    size: int

    def mapped(self) -> NDArray[Any]:
        """A fresh memory map, whose pages are released with the array."""
        count = math.prod(self.shape)
        flat = np.memmap(self.path, _NUMPY_TYPES[self.dtype], "r", self.offset, (count,))
        return np.asarray(flat).reshape(self.shape)

    def floats(self, part: NDArray[Any]) -> NDArray[np.float32]:
        """Converts a slice of `mapped` to float32. U8 is read as E8M0, as in MXFP4's scales."""
        if self.dtype == "BF16":
            return (part.astype(np.uint32, "C") << 16).view(np.float32)
        if part.dtype == np.uint8:
            return FLOAT_VALUES["e4m3" if self.dtype == "F8_E4M3" else "e8m0"].take(part)
        return part.astype(np.float32, "C")


def raw_tensors(path: Path) -> list[RawTensor]:
    """Reads the header of a file that safetensors has already validated."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    return [
        RawTensor(
            path=path,
            name=name,
            dtype=entry["dtype"],
            shape=tuple(entry["shape"]),
            offset=8 + length + entry["data_offsets"][0],
            size=entry["data_offsets"][1] - entry["data_offsets"][0],
        )
        for name, entry in entries.items()
    ]
