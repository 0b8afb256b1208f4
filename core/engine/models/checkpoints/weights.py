"""Weights made of other weights. Nothing is read until a worker asks for the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from engine.contract import Weight

if TYPE_CHECKING:
    import torch


def derived(weight: Weight, change: Callable[[torch.Tensor], torch.Tensor], *shape: int) -> Weight:
    """It has no packed form, which `change` would make untrue."""
    return replace(
        weight, shape=shape or weight.shape, read=lambda: change(weight.read()), packed=None
    )


def cut(weight: Weight, span: range, axis: int = 0) -> Weight:
    """A view, so that only its part of a mapped file is read."""
    shape = (*weight.shape[:axis], len(span), *weight.shape[axis + 1 :])
    return derived(weight, lambda whole: whole.narrow(axis, span.start, len(span)), *shape)


def rows_at(weight: Weight, indices: Sequence[int]) -> Weight:
    """A permutation or a selection along the first axis."""
    return derived(weight, lambda whole: whole[list(indices)], len(indices), *weight.shape[1:])


def reshaped(weight: Weight, *shape: int) -> Weight:
    """With its axes regrouped. A matrix keeps its last axis."""
    return derived(weight, lambda whole: whole.reshape(shape), *shape)


def transposed(weight: Weight) -> Weight:
    """With its last two axes swapped."""
    *leading, rows, columns = weight.shape
    return derived(weight, lambda matrices: matrices.mT, *leading, columns, rows)


def filled(name: str, value: float, *shape: int) -> Weight:
    import torch

    return Weight(name=name, shape=shape, read=lambda: torch.full(shape, float(value)))


def padded(weight: Weight, rows: int) -> Weight:
    """With rows of zeros after its own."""
    if not (missing := rows - weight.shape[0]):
        return weight
    return concatenated([weight, filled("padding", 0, missing, *weight.shape[1:])])


def concatenated(parts: Sequence[Weight]) -> Weight:
    """The parts one after another along their first axis, in the precision of the first."""
    if len(parts) == 1:
        return parts[0]
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])

    def read() -> torch.Tensor:
        # A part at a time: `torch.cat` would hold all of them beside the result.
        first = parts[0].read()
        whole = first.new_empty(shape)
        for part, place in zip(parts, whole.split([p.shape[0] for p in parts]), strict=True):
            place.copy_(first if part is parts[0] else part.read())
        return whole

    return Weight(name="+".join(part.name for part in parts[:3]), shape=shape, read=read)


def stacked(parts: Sequence[Weight]) -> Weight:
    return concatenated([reshaped(part, 1, *part.shape) for part in parts])
