"""Every op, and attention, in numpy's float32. It shares no code with the sdk or any plugin."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.contract import Activation, LayerSpec

Array = NDArray[Any]


def log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def attention(layer: LayerSpec, q: Array, k: Array, v: Array) -> Array:
    """Over one whole sequence, with no cache."""
    k, v = (part.repeat(layer.heads // layer.kv_heads, axis=1) for part in (k, v))
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * layer.scale
    if layer.softcap is not None:
        scores = layer.softcap * np.tanh(scores / layer.softcap)
    distance = np.subtract.outer(np.arange(len(q)), np.arange(len(q)))
    visible = (distance >= 0) & (distance < (layer.window or len(q)))
    weights = np.exp(log_softmax(np.where(visible, scores, -np.inf)))
    return np.asarray((weights @ v.transpose(1, 0, 2)).transpose(1, 0, 2).reshape(len(q), -1))


class ReferenceOps:
    def embedding(self, ids: Array, matrix: Array) -> Any:
        return matrix[ids]

    def take_rows(self, x: Array, rows: Array) -> Any:
        return x[rows]

    def linear(self, x: Array, matrix: Array, bias: Array | None) -> Any:
        return x @ matrix.T + (0 if bias is None else bias)

    def rms_norm(self, x: Array, weight: Array, eps: float) -> Any:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight

    def add_rms_norm(self, x: Array, residual: Array, weight: Array, eps: float) -> Any:
        return self.rms_norm(x + residual, weight, eps), x + residual

    def layer_norm(self, x: Array, weight: Array, bias: Array, eps: float) -> Any:
        return self.rms_norm(x - x.mean(-1, keepdims=True), weight, eps) + bias

    def split_heads(self, x: Array, counts: Sequence[int], head_size: int) -> Any:
        return np.split(x.reshape(len(x), -1, head_size), np.cumsum(counts)[:-1], axis=1)

    def rope(self, q: Array, k: Array, cos: Array, sin: Array) -> Any:
        half = cos.shape[1] // 2
        cos, sin = cos[:, None, :half], sin[:, None, :half]

        def rotated(x: Array) -> Array:
            a, b, rest = np.split(x, [half, 2 * half], axis=-1)
            return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)

        return rotated(q), rotated(k)

    def activation(self, x: Array, kind: Activation) -> Any:
        match kind:
            case "silu":
                return x / (1 + np.exp(-x))
            case "gelu":
                return x * (1 + np.vectorize(math.erf, otypes="f")(x / math.sqrt(2))) / 2
            case "gelu_tanh":
                return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
            case "relu":
                return np.maximum(x, 0)

    def gated_activation(self, x: Array, kind: Activation) -> Any:
        gate, up = np.split(x, 2, axis=-1)
        return self.activation(gate, kind) * up

    def add(self, a: Array, b: Array) -> Any:
        return a + b

    def scale(self, x: Array, factor: float) -> Any:
        return x * factor

    def softcap(self, x: Array, cap: float) -> Any:
        return cap * np.tanh(x / cap)

    def experts(
        self,
        x: Array,
        router_logits: Array,
        gate_up: Array,
        down: Array,
        top_k: int,
        renormalize: bool,
        kind: Activation,
    ) -> Any:
        out = np.zeros_like(x)
        for token, shares in enumerate(np.exp(log_softmax(router_logits))):
            chosen = np.argsort(-shares)[:top_k]
            total = shares[chosen].sum() if renormalize else 1
            for expert in chosen:
                inner = self.gated_activation(gate_up[expert] @ x[token], kind)
                out[token] += shares[expert] / total * (down[expert] @ inner)
        return out
