"""`engine.contract.Ops`. It takes just the shapes that 1.0 describes, and broadcasts nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from engine.contract import Activation, Weight

_erf = np.vectorize(math.erf, otypes=[np.float32])
_ACTIVATIONS = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
}


@dataclass(frozen=True, eq=False)
class Tensor:
    """It has no shape and no operators, like the nodes of a compiler's graph."""

    values: Any


@dataclass(frozen=True, eq=False)
class Matrix:
    """Only `linear` and `embedding` can use one."""

    columns: Any


class NumpyOps:
    def constant(self, weight: Weight) -> Tensor:
        return Tensor(_read(weight))

    def matrix(self, weight: Weight) -> Matrix:
        assert len(weight.shape) == 2
        return Matrix(_read(weight).T)

    def embedding(self, ids: Tensor, matrix: Matrix) -> Tensor:
        return Tensor(matrix.columns.T[ids.values])

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        assert x.values.ndim == 2
        product = x.values @ matrix.columns
        return Tensor(product if bias is None else product + _per_channel(bias, product))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        root = np.sqrt((x.values**2).mean(-1, keepdims=True) + eps)
        return Tensor(x.values / root * _per_channel(weight, x.values))

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = self.add(x, residual)
        return self.rms_norm(total, weight, eps), total

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        centred = Tensor(x.values - x.values.mean(-1, keepdims=True))
        return Tensor(self.rms_norm(centred, weight, eps).values + _per_channel(bias, x.values))

    def split_heads(self, x: Tensor, counts: Sequence[int], head_size: int) -> Sequence[Tensor]:
        assert x.values.shape[1:] == (sum(counts) * head_size,)
        heads = x.values.reshape(-1, sum(counts), head_size)
        return [Tensor(part) for part in np.split(heads, np.cumsum(counts)[:-1], axis=1)]

    def rope(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        # The second halves of cos and sin are promised to equal the first, and are not read.
        half = cos.values.shape[1] // 2
        c, s = cos.values[:, None, :half], sin.values[:, None, :half]

        def rotated(x: Tensor) -> Tensor:
            a, b, rest = np.split(x.values, [half, 2 * half], axis=2)
            return Tensor(np.concatenate([a * c - b * s, b * c + a * s, rest], axis=2))

        return rotated(q), rotated(k)

    def activation(self, x: Tensor, kind: Activation) -> Tensor:
        return Tensor(_ACTIVATIONS[kind](x.values))

    def gated_activation(self, x: Tensor, kind: Activation) -> Tensor:
        gate, up = np.split(x.values, 2, axis=-1)
        return Tensor(_ACTIVATIONS[kind](gate) * up)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        assert a.values.shape == b.values.shape
        return Tensor(a.values + b.values)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return Tensor(x.values * float(factor))

    def softcap(self, x: Tensor, cap: float) -> Tensor:
        return Tensor(cap * np.tanh(x.values / cap))

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return Tensor(x.values[rows.values])


def _read(weight: Weight) -> Any:
    stored = weight.read()
    assert stored.is_floating_point() and tuple(stored.shape) == weight.shape
    return stored.float().numpy().copy()


def _per_channel(vector: Tensor, of: Any) -> Any:
    assert vector.values.shape == of.shape[-1:]
    return vector.values
