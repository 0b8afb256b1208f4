"""Lazy slicing, reshaping and concatenation of weights. Nothing is read until a worker asks.

All but `derived` keep a quantized weight packed wherever that is exact.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from engine.contract import Weight
from engine.models.checkpoints import packed
from engine.models.checkpoints.dequantizer import QuantizedWeight

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class _Transposed(Weight):
    """It has no packed form, but transposing it again gives one that may."""

    original: Weight


def derived(weight: Weight, change: Callable[[torch.Tensor], torch.Tensor], *shape: int) -> Weight:
    """Applies `change` when the weight is read. The result is not packed."""
    return Weight(
        name=weight.name,
        shape=shape or weight.shape,
        read=lambda: change(weight.read()),
        role=weight.role,
    )


def sliced(weight: Weight, span: range, axis: int = 0) -> Weight:
    """A slice. It is a view, so only that part of a mapped file is read."""
    return selected(weight, span, axis)


def selected(weight: Weight, indices: Sequence[int], axis: int = 0) -> Weight:
    """Selects or permutes entries along an axis."""
    axis, last = axis % len(weight.shape), len(weight.shape) - 1
    if isinstance(indices, range) and indices == range(weight.shape[axis]):
        return weight
    if isinstance(weight, _Transposed):
        swapped = {last: last - 1, last - 1: last}.get(axis, axis)
        return replace(transposed(selected(weight.original, indices, swapped)), role=weight.role)
    shape = (*weight.shape[:axis], len(indices), *weight.shape[axis + 1 :])
    if isinstance(weight, QuantizedWeight) and (runs := _select(weight, indices, axis)):
        return _repacked(weight, shape, runs)
    if isinstance(indices, range) and indices.step > 0:
        where: slice | list[int] = slice(indices.start, indices.stop, indices.step)
    else:
        where = list(indices)
    return derived(weight, lambda full: full[(*[slice(None)] * axis, where)], *shape)


def reshaped(weight: Weight, *shape: int) -> Weight:
    """It stays packed if its last axis is unchanged."""
    if isinstance(weight, QuantizedWeight) and shape[-1] == weight.shape[-1]:
        return _repacked(weight, shape, weight.runs)
    return derived(weight, lambda full: full.reshape(shape), *shape)


def transposed(weight: Weight) -> Weight:
    """With its last two axes swapped."""
    if isinstance(weight, _Transposed):
        return replace(weight.original, role=weight.role)
    *leading, rows, columns = weight.shape
    return _Transposed(
        name=weight.name,
        shape=(*leading, columns, rows),
        read=lambda: weight.read().mT,
        role=weight.role,
        original=weight,
    )


def filled(name: str, value: float, *shape: int) -> Weight:
    def read() -> torch.Tensor:
        import torch

        return torch.full(shape, float(value))

    return Weight(name=name, shape=shape, read=read)


def padded(weight: Weight, rows: int) -> Weight:
    """Appends rows of zeros, up to `rows` in all."""
    if not (missing := rows - weight.shape[0]):
        return weight
    if isinstance(weight, QuantizedWeight) and len(weight.shape) > 1:
        zeros = packed.zero_rows(weight.runs[-1], missing * math.prod(weight.shape[1:-1]))
        return _repacked(weight, (rows, *weight.shape[1:]), packed.merged([*weight.runs, zeros]))
    return concatenated([weight, filled("padding", 0, missing, *weight.shape[1:])])


def concatenated(parts: Sequence[Weight]) -> Weight:
    """The parts one after another along their first axis. It is packed if all of them are."""
    if len(parts) == 1:
        return parts[0]
    name = "+".join(part.name for part in parts[:3])
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    quantized = [part for part in parts if isinstance(part, QuantizedWeight)]
    if len(quantized) == len(parts) and len(shape) > 1:
        runs = packed.merged([run for part in quantized for run in part.runs])
        return replace(_repacked(quantized[0], shape, runs), name=name)

    def read() -> torch.Tensor:
        import torch

        # A part at a time: `torch.cat` would hold all of them beside the result.
        first = parts[0].read()
        # A dequantized part has the activations' precision, and must not be rounded further.
        dtype = getattr(torch, quantized[0].dequantizer.dtype) if quantized else first.dtype
        full = first.new_empty(shape, dtype=dtype)
        start = 0
        for part in parts:
            values = first if part is parts[0] else part.read()
            if not quantized:  # A part with an adapter merged into it may be more exact.
                full = full.to(torch.promote_types(full.dtype, values.dtype))
            full[start : start + len(values)] = values
            start += len(values)
        return full

    return Weight(name=name, shape=shape, read=read, role=parts[0].role)


def stacked(parts: Sequence[Weight]) -> Weight:
    return concatenated([reshaped(part, 1, *part.shape) for part in parts])


def _repacked(weight: QuantizedWeight, shape: tuple[int, ...], runs: packed.Runs) -> Weight:
    return replace(weight.dequantizer.weight(weight.name, shape, runs), role=weight.role)


def _select(weight: QuantizedWeight, indices: Sequence[int], axis: int) -> packed.Runs | None:
    shape = weight.shape
    if len(indices) == 0:
        return None
    if axis == len(shape) - 1:
        return packed.select_columns(weight.runs, indices)
    chosen, inner = np.asarray(indices), math.prod(shape[axis + 1 : -1])

    def source(rows: packed.Indices) -> packed.Indices:
        outer, place = np.divmod(rows // inner, len(chosen))
        found: packed.Indices = (outer * shape[axis] + chosen[place]) * inner + rows % inner
        return found

    return packed.select_rows(weight.runs, math.prod(shape[:axis]) * len(chosen) * inner, source)
