"""Every op, attention and recurrence in numpy. It shares no code with the sdk or any plugin."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from engine.contract import Activation, Binary, DType, LayerSpec, Sampling, Unary

Array = NDArray[Any]


def log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def probabilities(logits: Array, sampling: Sampling) -> Array:
    """Of each token, in the first row of `sampling`."""
    logits, ids = logits.astype(np.float64), np.arange(len(logits))
    if sampling.forced_ids[0] >= 0:
        return np.asarray(ids == sampling.forced_ids[0], np.float64)
    for change in sampling.adjustments:
        repeated, penalty = logits[change.repeated_ids], change.repetition_penalty
        logits[change.repeated_ids] = np.where(repeated > 0, repeated / penalty, repeated * penalty)
        logits[change.bias_ids] += change.bias
        if change.allowed is not None:
            logits[(change.allowed[ids // 32] >> ids % 32) & 1 == 0] = -np.inf
    if sampling.temperature[0] == 0:
        return np.asarray(ids == logits.argmax(), np.float64)
    order = np.argsort(-logits)[: sampling.top_k[0] or None]
    weights = np.exp((logits[order] - logits.max()) / sampling.temperature[0])
    weights[weights < sampling.min_p[0]] = 0
    if sampling.top_p[0] < 1:
        weights[weights.cumsum() - weights >= sampling.top_p[0] * weights.sum()] = 0
    shares = np.zeros_like(logits)
    shares[order] = weights / weights.sum()
    return shares


def rounded(values: Array, dtype: DType) -> Array:
    """The nearest values that the dtype holds, as float32."""
    if dtype != "bfloat16":
        return values.astype(dtype).astype(np.float32, copy=False)
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.round(fraction * 256) / 256, exponent), np.float32)


def attention(
    layer: LayerSpec,
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None = None,
    rows: Array | None = None,
    ends: Array | None = None,
) -> Array:
    """Over one whole sequence, with no cache. All but these `rows` of the result are zeros."""
    rows = np.arange(len(q)) if rows is None else rows
    grouped = q[rows].reshape(len(rows), layer.kv_heads, -1, layer.head_size)
    scores = grouped.transpose(1, 2, 0, 3) @ k.transpose(1, 2, 0)[:, None] * layer.scale
    if layer.softcap is not None:
        scores = layer.softcap * np.tanh(scores / layer.softcap)
    distance = np.subtract.outer(rows, np.arange(len(q)))
    ahead = (ends[rows] - rows - 1)[:, None] if layer.bidirectional and ends is not None else 0
    visible = (distance >= -ahead) & (distance < (layer.window or len(q)))
    scores = np.where(visible, scores, -np.inf)
    if sinks is not None:
        column = np.broadcast_to(sinks.reshape(layer.kv_heads, -1, 1, 1), (*scores.shape[:-1], 1))
        scores = np.concatenate([scores, column], axis=-1)
    weights = np.exp(log_softmax(scores))[..., : len(q)]
    out = np.zeros((len(q), layer.heads * v.shape[-1]), weights.dtype)
    attended = weights @ v.transpose(1, 0, 2)[:, None]
    out[rows] = attended.transpose(2, 0, 1, 3).reshape(len(rows), -1)
    return out


class ReferenceRecur:
    """Over one whole sequence, a token at a time."""

    def causal_conv(self, state: int, x: Array, weight: Array, bias: Array | None) -> Any:
        taps = weight.shape[1]
        windows = sliding_window_view(np.pad(x, [(taps - 1, 0), (0, 0)]), taps, axis=0)
        return (windows * weight).sum(-1) + (0 if bias is None else bias)

    def gated_delta_rule(
        self, state: int, q: Array, k: Array, v: Array, log_decay: Array, beta: Array
    ) -> Any:
        return _scan(q, k, v, log_decay, beta, delta_rule=True)

    def selective_scan(self, state: int, q: Array, k: Array, v: Array, dt: Array, a: Array) -> Any:
        return _scan(q, k, v, a * dt, dt, delta_rule=False)


def _scan(q: Array, k: Array, v: Array, log_decay: Array, rate: Array, delta_rule: bool) -> Array:
    q, k = (part.repeat(v.shape[1] // part.shape[1], axis=1) for part in (q, k))
    state, out = np.zeros((*k.shape[1:], v.shape[2])), np.empty_like(v)
    for t in range(len(v)):
        state *= np.exp(log_decay[t])[:, None, None]
        new = v[t] - (k[t, :, None] @ state)[:, 0] if delta_rule else v[t]
        state += k[t, :, :, None] * (rate[t, :, None] * new)[:, None]
        out[t] = (q[t, :, None] @ state)[:, 0]
    return out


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

    def to_float32(self, x: Array) -> Any:
        return x

    def to_activation_dtype(self, x: Array) -> Any:
        return x

    def reshape(self, x: Array, row_shape: Sequence[int]) -> Any:
        return x.reshape(len(x), *row_shape)

    def narrow(self, x: Array, start: int, size: int) -> Any:
        return x[..., start : start + size]

    def concat(self, parts: Sequence[Array]) -> Any:
        return np.concatenate(parts, axis=-1)

    def unary(self, x: Array, kind: Unary) -> Any:
        match kind:
            case "sigmoid":
                return np.exp(-np.logaddexp(0, -x))
            case "softplus":
                return np.logaddexp(0, x)
            case "rsqrt":
                return x**-0.5
            case "exp" | "log":
                return getattr(np, kind)(x)

    def binary(self, a: Array, b: Array | float, kind: Binary) -> Any:
        return getattr(np, kind)(a, b)

    def sum(self, x: Array) -> Any:
        return x.sum(-1, keepdims=True)

    def softmax(self, x: Array) -> Any:
        return np.exp(log_softmax(x))

    def top_k_mask(self, x: Array, k: int) -> Any:
        return (np.argsort(np.argsort(-x)) < k).astype(x.dtype)

    def dispatch(self, x: Array, weights: Array, top_k: int) -> Any:
        tokens, experts = np.nonzero(weights)
        return x[tokens], (tokens, experts, weights)

    def expert_linear(self, x: Array, routing: Any, matrices: Array, bias: Array | None) -> Any:
        _, experts, _ = routing
        return (matrices[experts] @ x[..., None])[..., 0] + (0 if bias is None else bias[experts])

    def combine(self, x: Array, routing: Any) -> Any:
        tokens, experts, weights = routing
        out = np.zeros((len(weights), x.shape[1]), x.dtype)
        np.add.at(out, tokens, x * weights[tokens, experts, None])
        return out

    def head_linear(self, x: Array, matrices: Array) -> Any:
        return (matrices @ x[..., None])[..., 0]

    def lora_target(self, name: str, inputs: int, outputs: Sequence[int]) -> Any:
        return name, np.cumsum(outputs)[:-1]

    def add_lora(self, y: Array, x: Array, target: Any, adapters: Array) -> Any:
        """It has no slots: each row comes with its adapter itself."""
        (name, cuts), y = target, y.copy()
        for row, adapter in enumerate(adapters):
            for out, part in zip(np.split(y[row], cuts), adapter.get(name, ()), strict=False):
                if part is not None:
                    out += part.b @ (part.a @ x[row])
        return y
