"""Weights that are stored quantized: their codes and scales go into panels as they are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from engine.contract import EngineError, PackedRows, PackedValues
from engine_native import _kernels
from engine_native._layouts import Layout, kernel_layout

# The codes that are in memory at a time, one in each byte.
_SLICE_CODES = 4 << 20


@dataclass(frozen=True)
class Part:
    """The rows of a `PackedRows` that belong to one matrix."""

    run: PackedRows
    start: int
    stop: int


def parts_of_matrices(runs: Sequence[PackedRows], rows: int) -> Iterator[list[Part]]:
    """Cuts a stack's runs where one matrix of `rows` rows ends and the next begins."""
    parts, missing = [], rows
    for run in runs:
        start = 0
        while start < run.rows:
            stop = min(run.rows, start + missing)
            parts.append(Part(run, start, stop))
            start, missing = stop, missing - (stop - start)
            if missing == 0:
                yield parts
                parts, missing = [], rows


def write_part(part: Part, columns: int, backend: _kernels.Backend, file: IO[bytes]) -> Layout:
    format, panel_rows = part.run.format, backend.panel_rows
    layout: Layout = {
        "rows": part.stop - part.start,
        "columns": columns,
        "panel_rows": panel_rows,
        "type": "float16" if format.scale_type == "int8" else "float32",
        "codes": format.codes,
        "group": format.group_size,
        "scale_type": format.scale_type,
        "shift": format.shift,
        "super_group": format.super_group_size or 0,
        "permuted": format.permuted,
    }
    step = panel_rows * max(1, _SLICE_CODES // (columns * panel_rows))
    for start in range(part.start, part.stop, step):
        stop = min(part.stop, start + step)
        values = part.run.read(start, stop)
        of_slice = kernel_layout({**layout, "rows": stop - start, "permuted": False})
        panels = np.zeros(of_slice.bytes, np.uint8)
        backend.pack_quantized(*_arrays(values), of_slice, panels)
        file.write(panels.data)
    if format.permuted:
        order = _checked_order(values.input_order, columns)
        file.write(order.tobytes().ljust(kernel_layout(layout).order_bytes, b"\0"))
    return layout


def _arrays(values: PackedValues) -> tuple[Any, Any, Any, Any, Any]:
    shifts = values.zero_points if values.format.shift == "zero_points" else values.offsets

    def floats(array: NDArray[Any] | None) -> NDArray[np.float32]:
        return np.ascontiguousarray(() if array is None else array, np.float32)

    return (
        np.ascontiguousarray(values.codes),
        floats(values.scales),
        floats(shifts),
        floats(values.super_scales),
        floats(values.super_offsets),
    )


def _checked_order(order: NDArray[np.int32] | None, columns: int) -> NDArray[np.int32]:
    """The kernels use it as indices, without bounds checks."""
    if order is None or not np.array_equal(np.sort(order), np.arange(columns)):
        raise EngineError(
            "The column order of a quantized matrix is not a permutation. Download the model again."
        )
    return order.astype(np.int32)
