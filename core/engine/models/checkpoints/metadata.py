"""A checkpoint with shapes and formats but no values, from config.json or a GGUF header."""

import math
from typing import Any, NoReturn

import numpy as np

from engine.contract import PackedRows, PackedSupport, Weight
from engine.models.checkpoints.checkpoint import DummyCheckpoint
from engine.models.checkpoints.dequantizer import Dequantizer
from engine.models.checkpoints.gguf.repository import GgufRepository
from engine.models.checkpoints.quantized.expected import expected_formats
from engine.models.checkpoints.repository import Repository


class MetadataCheckpoint(DummyCheckpoint):
    """Without a repository, no weight is quantized."""

    def __init__(self, repository: Repository | None, supported: tuple[PackedSupport, ...]) -> None:
        self._dequantizer = Dequantizer(supported=supported)
        self._listed: dict[str, Weight] = {}
        self._formats = None
        if isinstance(repository, GgufRepository):
            from engine.models.checkpoints.gguf.tensors import gguf_weights

            self._listed = gguf_weights(repository.open(), self._dequantizer)
        elif repository:
            self._formats = expected_formats(repository)

    def __contains__(self, name: str) -> bool:
        return name in self._listed or not self._listed

    def take(self, name: str, *shape: int) -> Weight:
        if (listed := self._listed.get(name)) and listed.shape == shape and len(shape) > 1:
            return listed
        if self._formats and (format := self._formats.of(name, shape)):
            rows = PackedRows(format=format, rows=math.prod(shape[:-1]), read=_unreadable)
            return self._dequantizer.weight(name, shape, (rows,))
        return Weight(name=name, shape=shape, read=_one)


def _one() -> Any:
    """Stands in for the scalars that a few layers read while they are built."""
    return np.float32(1)


def _unreadable(start: int, stop: int) -> NoReturn:
    raise AssertionError("a MetadataCheckpoint has no values")
