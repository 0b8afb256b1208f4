"""`engine.contract.Ops` and `PrimitiveOps` in float32. No shape or branch depends on a value."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from engine.contract import Activation, Binary, Unary, Weight
from numpy import ndarray as Array


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _normal_cdf(x: Array) -> Array:
    """numpy has no erf. This is formula 26.2.17 of Abramowitz and Stegun, good to 1e-7."""
    t = 1 / (1 + 0.2316419 * abs(x))
    series = -0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))
    tail = 0.39894228 * np.exp(-x * x / 2) * t * (0.31938153 + t * series)
    return np.where(x < 0, tail, 1 - tail)


_ACTIVATIONS = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_tanh": lambda x: x * (1 + np.tanh(0.79788456 * (x + 0.044715 * x * x * x))) / 2,
    "relu": lambda x: np.maximum(x, 0),
}
_UNARY = {
    "sigmoid": _sigmoid,
    "softplus": lambda x: np.logaddexp(x, 0),
    "exp": np.exp,
    "log": np.log,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_BINARY = {
    "add": np.add,
    "multiply": np.multiply,
    "divide": np.divide,
    "minimum": np.minimum,
    "maximum": np.maximum,
}


class Frozen11NumpyOps:
    def constant(self, weight: Weight) -> Array:
        # A copy: what was read may still map the checkpoint's file.
        return np.array(weight.read_numpy())

    def matrix(self, weight: Weight) -> Array:
        return self.constant(weight)

    def embedding(self, ids: Array, matrix: Array) -> Array:
        return matrix[ids]

    def linear(self, x: Array, matrix: Array, bias: Array | None) -> Array:
        product = np.inner(x, matrix)
        return product if bias is None else product + bias

    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight

    def add_rms_norm(
        self, x: Array, residual: Array, weight: Array, eps: float
    ) -> tuple[Array, Array]:
        total = x + residual
        return self.rms_norm(total, weight, eps), total

    def layer_norm(self, x: Array, weight: Array, bias: Array, eps: float) -> Array:
        return self.rms_norm(x - x.mean(-1, keepdims=True), weight, eps) + bias

    def split_heads(self, x: Array, counts: Sequence[int], head_size: int) -> Sequence[Array]:
        return np.split(x.reshape(len(x), -1, head_size), list(accumulate(counts[:-1])), axis=1)

    def rope(self, q: Array, k: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
        half = cos.shape[-1] // 2
        cos, sin = cos[:, None, :half], sin[:, None, :half]

        def rotate(x: Array) -> Array:
            a, b, rest = np.split(x, [half, 2 * half], axis=-1)
            return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)

        return rotate(q), rotate(k)

    def activation(self, x: Array, kind: Activation) -> Array:
        return _ACTIVATIONS[kind](x)

    def gated_activation(self, x: Array, kind: Activation) -> Array:
        gate, up = np.split(x, 2, axis=-1)
        return self.activation(gate, kind) * up

    def add(self, a: Array, b: Array) -> Array:
        return a + b

    def scale(self, x: Array, factor: float) -> Array:
        return x * factor

    def softcap(self, x: Array, cap: float) -> Array:
        return cap * np.tanh(x / cap)

    def take_rows(self, x: Array, rows: Array) -> Array:
        return x[rows]

    # Feature.PRIMITIVES: core builds the gates and routers of newer families from these.

    def float32_constant(self, weight: Weight) -> Array:
        return self.constant(weight)

    def to_float32(self, x: Array) -> Array:
        return x

    def to_activation_dtype(self, x: Array) -> Array:
        return x

    def reshape(self, x: Array, row_shape: Sequence[int]) -> Array:
        return x.reshape(len(x), *row_shape)

    def narrow(self, x: Array, start: int, size: int) -> Array:
        return x[..., start : start + size]

    def concat(self, parts: Sequence[Array]) -> Array:
        return np.concatenate(parts, axis=-1)

    def unary(self, x: Array, kind: Unary) -> Array:
        return _UNARY[kind](x)

    def binary(self, a: Array, b: Array | float, kind: Binary) -> Array:
        return _BINARY[kind](a, b)

    def sum(self, x: Array) -> Array:
        return x.sum(-1, keepdims=True)

    def softmax(self, x: Array) -> Array:
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    def top_k_mask(self, x: Array, k: int) -> Array:
        # By rank, since a threshold would let ties through.
        ranks = np.argsort(np.argsort(-x))
        return (ranks < k).astype(x.dtype)
