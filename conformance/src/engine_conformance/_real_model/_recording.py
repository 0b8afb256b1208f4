"""Runs the reference and records each op's result: its inputs, and a sketch of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
import torch

from engine.contract import DType, Weight
from engine_conformance._real_model._cpu_reference import Reference
from engine_conformance._real_model._intercepting import Labels, Op
from engine_conformance._running._reference import Array

_SKETCH_SIZE = 64


@dataclass(frozen=True, kw_only=True)
class Value:
    call: int
    """Calls are numbered from 0 in a step."""
    output: int | None
    """Its place, if the op gives several."""
    label: str
    inputs: frozenset[int]
    """The earlier values that the call takes."""
    after_torch_code: bool
    """The model's own torch code made an input. It is taken to follow from the latest call."""
    rows: Literal["tokens", "logit_rows", "unknown"]
    is_routed: bool
    """It is between `dispatch` and `combine`. Its rows are those that `combine` makes of it."""
    row_shape: tuple[int, ...]
    is_float32: bool
    sketch: Array | None
    """None if logprobs cannot show it: its rows are unknown, or have a single column."""


def sketch(rows: Array) -> Array:
    """A few random projections of each row, which keep distances, so that all values fit memory.

    The mean is left out, since logprobs do not tell it.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray((rows - rows.mean(1, keepdims=True)) @ _directions(rows.shape[1]))


@cache
def _directions(width: int) -> Array:
    return np.random.default_rng(0).standard_normal((width, _SKETCH_SIZE), np.float32)


class Recording(Reference):
    """It tells tensors apart by attributes that it sets on them."""

    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype)
        self.values: list[Value] = []
        self.ops_called: list[str] = []
        self.first_uses: dict[int, int] = {}
        """For each weight, in the order of placing, the first call that takes it."""
        self._labels, self._placed = Labels(), 0
        self._routing: Any = None

    def begin(self, tokens: int, rows: int) -> None:
        super().begin(tokens, rows)
        self._tokens, self._rows = tokens, rows

    def place(self, name: str, op: Op, weight: Weight) -> Any:
        placed = super().place(name, op, weight)
        placed.as_weight = self._placed, weight.name
        self._placed += 1
        return placed

    def call(self, name: str, op: Op, arguments: Sequence[Any]) -> Any:
        result, number = super().call(name, op, arguments), len(self.ops_called)
        self.ops_called.append(name)
        weights = dict(x.as_weight for x in arguments if hasattr(x, "as_weight"))
        self.first_uses = dict.fromkeys(weights, number) | self.first_uses
        label = self._labels.of(name, arguments, list(weights.values()))
        inputs, after_torch_code = self._inputs(arguments[0] if name == "concat" else arguments)
        if name == "dispatch":
            self._routing = result[1]
        elif name == "combine":
            self._routing = None
        routed = self._routing is not None
        several = not isinstance(result, torch.Tensor)
        for output, x in enumerate(result) if several else [(None, result)]:
            if isinstance(x, torch.Tensor):
                x.as_value = len(self.values)  # type: ignore[attr-defined]
                flat = x.flatten(1)
                flat = self.ops.combine(flat, self._routing) if routed else flat
                rows = self._kind_of_rows(flat)
                is_readable = rows != "unknown" and flat.shape[1] > 1
                value = Value(
                    call=number,
                    output=output,
                    label=label,
                    inputs=inputs,
                    after_torch_code=after_torch_code,
                    rows=rows,
                    is_routed=routed,
                    row_shape=tuple(x.shape[1:]),
                    is_float32=x.dtype == torch.float32,
                    sketch=sketch(flat.float().numpy()) if is_readable else None,
                )
                self.values.append(value)
        return result

    def _inputs(self, arguments: Sequence[Any]) -> tuple[frozenset[int], bool]:
        tensors = [x for x in arguments if isinstance(x, torch.Tensor) and x.is_floating_point()]
        numbers = {getattr(x, "as_value", None) for x in tensors if not hasattr(x, "as_weight")}
        known = {number for number in numbers if number is not None}
        if None in numbers:
            known |= {n for n, x in enumerate(self.values) if x.call == self.values[-1].call}
        return frozenset(known), None in numbers

    def _kind_of_rows(self, x: torch.Tensor) -> Literal["tokens", "logit_rows", "unknown"]:
        if len(x) == self._tokens:
            return "tokens"
        return "logit_rows" if len(x) == self._rows else "unknown"
