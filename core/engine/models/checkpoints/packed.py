"""Slices and concatenates quantized matrices without dequantizing them, and lazily.

A run is a `PackedRows`: consecutive rows in one format.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.contract import PackedFormat, PackedRows, PackedValues

Runs = tuple[PackedRows, ...]
Indices = NDArray[np.int64]

_PER_GROUP = ("scales", "zero_points", "offsets")
_PER_SUPER_GROUP = ("super_scales", "super_offsets")
_PER_ROW = ("codes", *_PER_GROUP, *_PER_SUPER_GROUP)
# Rows that are further apart than this are read separately.
_MAX_SKIPPED_ROWS = 256


def symmetric_zero_point(format: PackedFormat) -> int:
    """The code of 0, where a format has neither zero points nor offsets."""
    bits = format.codes.removeprefix("uint")
    return 1 << (int(bits) - 1) if bits.isdigit() else 0


def merged(runs: Sequence[PackedRows]) -> Runs:
    """Merges adjacent runs of one format, unless each has its own input order (`g_idx`)."""
    result: list[PackedRows] = []
    for format, neighbours in groupby(runs, lambda run: run.format):
        alike = tuple(neighbours)
        result += alike if format.permuted or len(alike) == 1 else [_chained(alike)]
    return tuple(result)


def select_rows(runs: Runs, count: int, source: Callable[[Indices], Indices]) -> Runs:
    """`source` maps new row indices to old ones. It is a function, since a table would be large."""
    starts = [0, *accumulate(run.rows for run in runs)]
    edges = [0, count]
    if len(runs) > 1:
        owners = np.searchsorted(starts, source(np.arange(count)), side="right")
        edges[1:1] = (np.flatnonzero(np.diff(owners)) + 1).tolist()

    def part(first: int, end: int) -> PackedRows:
        owner = bisect_right(starts, int(source(np.array([first]))[0])) - 1

        def read(start: int, stop: int) -> PackedValues:
            rows = source(np.arange(first + start, first + stop))
            return _gather(runs[owner], rows - starts[owner])

        return PackedRows(format=runs[owner].format, rows=end - first, read=read)

    return merged([part(first, end) for first, end in pairwise(edges)])


def select_columns(runs: Runs, columns: Sequence[int]) -> Runs | None:
    """A quantization group that the selection splits becomes smaller groups with the same scale.

    Returns None for permuted rows, whose groups would have unequal sizes.
    """
    if any(run.format.permuted for run in runs):
        return None
    return merged([_with_columns(run, columns) for run in runs])


def common_group_size(groups: NDArray[Any]) -> int:
    """Given each column's group, the largest uniform group size that crosses no group boundary."""
    return int(np.gcd.reduce(np.append(np.flatnonzero(np.diff(groups)) + 1, len(groups))))


def zero_rows(like: PackedRows, count: int) -> PackedRows:
    def read(start: int, stop: int) -> PackedValues:
        values = _gather(like, np.zeros(stop - start, np.int64))
        # The scales stay, since not every type of scale can hold 0.
        if values.offsets is not None:
            offsets = np.zeros_like(values.offsets)
            return replace(values, codes=np.zeros_like(values.codes), offsets=offsets)
        if values.zero_points is not None:
            return replace(values, codes=values.zero_points.repeat(like.format.group_size, axis=1))
        return replace(values, codes=np.full_like(values.codes, symmetric_zero_point(like.format)))

    return PackedRows(format=like.format, rows=count, read=read)


def _chained(runs: Runs) -> PackedRows:
    starts = [0, *accumulate(run.rows for run in runs)]

    def read(start: int, stop: int) -> PackedValues:
        touched = range(bisect_right(starts, start) - 1, bisect_right(starts, stop - 1))
        return _joined(
            [
                runs[i].read(max(start - starts[i], 0), min(stop - starts[i], runs[i].rows))
                for i in touched
            ]
        )

    return PackedRows(format=runs[0].format, rows=starts[-1], read=read)


def _gather(run: PackedRows, rows: Indices) -> PackedValues:
    if (np.diff(rows) == 1).all():
        return run.read(int(rows[0]), int(rows[-1]) + 1)
    wanted = np.unique(rows)
    clusters = np.split(wanted, np.flatnonzero(np.diff(wanted) > _MAX_SKIPPED_ROWS) + 1)
    spans = [(int(cluster[0]), int(cluster[-1]) + 1) for cluster in clusters]
    places = np.searchsorted(np.concatenate([np.arange(*span) for span in spans]), rows)
    values = _joined([run.read(*span) for span in spans])
    return replace(values, **_changed(values, _PER_ROW, lambda array: array[places]))


def _joined(parts: Sequence[PackedValues]) -> PackedValues:
    if len(parts) == 1:
        return parts[0]
    names = [name for name in _PER_ROW if getattr(parts[0], name) is not None]
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts]) for name in names
    }
    return replace(parts[0], **arrays)


def _with_columns(run: PackedRows, columns: Sequence[int]) -> PackedRows:
    old = run.format
    size = common_group_size(np.asarray(columns) // old.group_size)
    super_size = old.super_group_size and common_group_size(
        np.asarray(columns) // old.super_group_size
    )
    format = replace(old, group_size=size, super_group_size=super_size)

    def read(start: int, stop: int) -> PackedValues:
        values, indices = run.read(start, stop), np.asarray(columns)
        arrays: dict[str, Any] = {}
        for names, step, old_step in (
            (("codes",), 1, 1),
            (_PER_GROUP, size, old.group_size),
            (_PER_SUPER_GROUP, super_size or 1, old.super_group_size or 1),
        ):
            arrays |= _changed(values, names, partial(_columns_of, indices[::step] // old_step))
        return replace(values, format=format, **arrays)

    return PackedRows(format=format, rows=run.rows, read=read)


def _columns_of(indices: Indices, array: NDArray[Any]) -> NDArray[Any]:
    if (np.diff(indices) == 1).all():
        return array[:, indices[0] : indices[-1] + 1]
    return array.take(indices, axis=1)


def _changed(
    values: PackedValues, names: Sequence[str], change: Callable[[NDArray[Any]], NDArray[Any]]
) -> dict[str, Any]:
    arrays = {name: getattr(values, name) for name in names}
    return {name: change(array) for name, array in arrays.items() if array is not None}
