"""Hands quantized weights to a worker: packed if it declares their format, and else dequantized."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from engine.contract import DType, PackedFormat, PackedRows, PackedSupport, PackedValues, Weight
from engine.models.checkpoints.codes import FLOAT_VALUES
from engine.models.checkpoints.packed import Runs, symmetric_zero_point

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

_CHUNK_VALUES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class QuantizedWeight(Weight):
    runs: Runs
    """Its packed rows, even if the worker gets it dequantized: a slice then reads only its rows."""
    dequantizer: Dequantizer


class _Unpacked(PackedFormat):
    """Its `codes` are the numbers themselves, in float32. No worker sees it."""


class Dequantizer:
    def __init__(self, dtype: DType = "float32", supported: tuple[PackedSupport, ...] = ()) -> None:
        self.dtype, self.supported = dtype, supported
        self._expected_values = self._stored_bytes = self._unexpected_values = 0

    def stored(self, name: str, shape: tuple[int, ...], runs: Runs, size: int) -> Weight:
        """A checkpoint's weight, which takes `size` bytes there. It is counted for the log."""
        if not self._stays_packed(run.format for run in runs):
            self._expected_values += math.prod(shape)
            self._stored_bytes += size
        return self.weight(name, shape, runs)

    def weight(self, name: str, shape: tuple[int, ...], runs: Runs) -> QuantizedWeight:
        stays_packed = self._stays_packed(run.format for run in runs)

        def read() -> torch.Tensor:
            self._unexpected_values += math.prod(shape) * stays_packed
            return self._dequantize(shape, runs)

        return QuantizedWeight(
            name=name,
            shape=shape,
            read=read,
            packed=runs if stays_packed else None,
            runs=runs,
            dequantizer=self,
        )

    def log_expected_cost(self) -> None:
        """Call it before loading, so that it is the last log line if memory runs out."""
        if self._expected_values:
            logger.info(
                "This platform does not keep the checkpoint's format packed. Dequantized to %s, "
                "weights that are stored in %s take %s.",
                self.dtype,
                _size(self._stored_bytes),
                self._dequantized_size(self._expected_values),
            )

    def log_unexpected_cost(self) -> None:
        if self._unexpected_values:
            logger.info(
                "Some weights could not stay packed as the model uses them. "
                "Dequantized to %s, they take %s.",
                self.dtype,
                self._dequantized_size(self._unexpected_values),
            )

    def _stays_packed(self, formats: Iterable[PackedFormat]) -> bool:
        return all(
            not isinstance(format, _Unpacked)
            and any(item.covers(format) for item in self.supported)
            for format in formats
        )

    def _dequantized_size(self, values: int) -> str:
        return _size(values * (4 if self.dtype == "float32" else 2))

    def _dequantize(self, shape: tuple[int, ...], runs: Runs) -> torch.Tensor:
        import torch

        full = torch.empty(shape, dtype=getattr(torch, self.dtype))
        step = max(1, _CHUNK_VALUES // shape[-1])
        places = full.view(-1, shape[-1]).split([run.rows for run in runs])
        for run, place in zip(runs, places, strict=True):
            for start in range(0, run.rows, step):
                stop = min(start + step, run.rows)
                place[start:stop] = dequantized(run.read(start, stop))
        return full


def unpacked_rows(
    rows: int, width: int, read: Callable[[int, int], NDArray[np.float32]]
) -> PackedRows:
    """Wraps float rows as `PackedRows`, so that they can be sliced and concatenated alike."""
    format = _Unpacked(codes="e4m3", group_size=width, scale_type="float32")

    def values(start: int, stop: int) -> PackedValues:
        numbers: Any = read(start, stop)
        return PackedValues(format=format, codes=numbers, scales=np.ones((stop - start, 1), "f4"))

    return PackedRows(format=format, rows=rows, read=values)


def dequantized(values: PackedValues) -> torch.Tensor:
    """In float32, with the inputs in their own order."""
    import torch

    format = values.format
    if isinstance(format, _Unpacked):
        return torch.from_numpy(values.codes)
    table = FLOAT_VALUES.get(format.codes)
    numbers = values.codes.astype(np.float32, "C") if table is None else table.take(values.codes)
    full = torch.from_numpy(numbers)
    groups = full.view(len(full), -1, format.group_size)
    if values.zero_points is not None:
        groups -= torch.tensor(values.zero_points)[..., None]
    elif format.shift == "symmetric" and table is None:
        groups -= symmetric_zero_point(format)
    groups *= torch.tensor(values.group_scales())[..., None]
    if (offsets := values.group_offsets()) is not None:
        groups += torch.tensor(offsets)[..., None]
    if values.input_order is None:
        return full
    return full[:, torch.from_numpy(values.input_order.argsort())]


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 1 << 30 else f"{size / 2**20:.1f} MiB"
