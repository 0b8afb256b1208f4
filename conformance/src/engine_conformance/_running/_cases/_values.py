"""Cases with values as extreme as trained models have."""

from collections.abc import Callable
from functools import cache
from typing import Any, get_args

import numpy as np

from engine.contract import Activation, DType
from engine_conformance._running._cases._ops import experts
from engine_conformance._running._cases._synthetic import INPUT_VOCAB, Case, Compute, Loader
from engine_conformance._running._reference import Array, rounded
from engine_conformance._shapes import Shapes


@cache
def extreme_cases(shapes: Shapes, dtype: DType) -> dict[str, list[Case]]:
    # Llama has a few channels in the thousands. Those of Gemma 3 are past float16's range.
    largest, width = 2.0**14 if dtype == "float16" else 2.0**20, shapes.hidden
    kinds: tuple[Activation, ...] = get_args(Activation)
    return {
        "norms": [
            _norms(width, "a channel of 3,000", _with_outlier(3000), 1e-5),
            _norms(width, f"a channel of {largest:,.0f}", _with_outlier(largest), 1e-6),
            _norms(width, "values near 0.001, with eps 1e-06", _small(1e-3), 1e-6),
            _norms(width, "values near 0.003, with eps 1e-05", _small(3e-3), 1e-5),
            _norms(width, "rows of zeros, with eps 1e-12", _small(0), 1e-12),
            _shifted_layer_norm(width),
        ],
        "activations": [
            *(_activation(width, kind) for kind in kinds),
            _softcap(width),
            _linear(shapes, largest),
            experts(shapes, 5, 2, False, "silu", offset=120),
        ],
        "scores": [_scores(shapes, 128), _scores(shapes, 4096)],
    }


def _exact(load: Loader, values: Array) -> Any:
    return load.constant(rounded(values, "bfloat16"))


def _with_outlier(size: float) -> Callable[[Array], Array]:
    def values(normal: Array) -> Array:
        rows = normal * size / 64
        rows[:, 5] = size * np.sign(normal[:, 5])
        return rows

    return values


def _small(size: float) -> Callable[[Array], Array]:
    return lambda normal: normal * size


def _norms(width: int, what: str, values: Callable[[Array], Array], eps: float) -> Case:
    def build(load: Loader) -> Compute:
        ops, table = load.ops, _exact(load, values(load.normal(INPUT_VOCAB, width)))
        first, second, third, bias = (_exact(load, load.normal(width)) for _ in range(4))

        def compute(ids: Any, positions: Any, attend: Any) -> Any:
            x = ops.take_rows(table, ids)
            normal, _ = ops.add_rms_norm(x, x, first, eps)
            others = ops.add(ops.rms_norm(x, second, eps), ops.layer_norm(x, third, bias, eps))
            return ops.scale(ops.add(normal, others), 0.5)

        return compute

    return Case(f"rms_norm, add_rms_norm and layer_norm of {what}", width, build)


def _shifted_layer_norm(width: int) -> Case:
    def build(load: Loader) -> Compute:
        ops, table = load.ops, _exact(load, load.normal(INPUT_VOCAB, width) + 24)
        weight, bias = (_exact(load, load.normal(width, deviation=0.5)) for _ in range(2))
        return lambda ids, positions, attend: ops.layer_norm(
            ops.take_rows(table, ids), weight, bias, 1e-5
        )

    return Case("layer_norm of values near 24", width, build)


def _extremes(load: Loader, width: int, *sizes: float) -> Array:
    """Each row has these with both signs, among usual values."""
    values = load.normal(INPUT_VOCAB, width)
    values[:, : 2 * len(sizes)] = *sizes, *(-size for size in sizes)
    return load.random.permuted(values, axis=1)


def _activation(width: int, kind: Activation) -> Case:
    def build(load: Loader) -> Compute:
        ops, gates = load.ops, _extremes(load, width, 12, 48, 96, 192, 1024)
        up = load.random.uniform(0.5, 2, gates.shape)
        plain, gated = _exact(load, gates), _exact(load, np.hstack([gates, up]))

        def compute(ids: Any, positions: Any, attend: Any) -> Any:
            alone = ops.activation(ops.take_rows(plain, ids), kind)
            both = ops.add(alone, ops.gated_activation(ops.take_rows(gated, ids), kind))
            return ops.scale(both, 1 / 16)

        return compute

    return Case(f"{kind}, plain and gated, from -1,024 to 1,024", width, build)


def _softcap(width: int) -> Case:
    def build(load: Loader) -> Compute:
        ops, table = load.ops, _exact(load, _extremes(load, width, 64, 512, 4096))
        return lambda ids, positions, attend: ops.softcap(ops.take_rows(table, ids), 30.0)

    return Case("softcap of values up to 4,096", width, build)


def _linear(shapes: Shapes, largest: float) -> Case:
    """One input is large, and has small weights."""
    inputs, width = shapes.width(256), shapes.width(64)

    def build(load: Loader) -> Compute:
        ops, x = load.ops, load.normal(INPUT_VOCAB, inputs)
        matrix = load.normal(width, inputs, deviation=inputs**-0.5)
        x[:, 5], matrix[:, 5] = largest, load.normal(width) / largest
        table, weights = _exact(load, x), load.matrix(rounded(matrix, "bfloat16"))
        return lambda ids, positions, attend: ops.linear(ops.take_rows(table, ids), weights, None)

    return Case(f"linear of a channel of {largest:,.0f}", width, build)


def _scores(shapes: Shapes, step: int) -> Case:
    """One head's scores are 1 to 5 steps above 0, and the other's as many below.

    They are equal or far apart, so rounding does not change the result. Qwen2's first layer has
    such scores, and products of q and k that float16 does not hold.
    """
    layer, size = shapes.layer(2, 1), shapes.head_size

    def build(load: Loader) -> Compute:
        ops, values = load.ops, np.zeros((INPUT_VOCAB, 4, size))
        values[:, :2, 0] = np.array([1, -1]) * step / 64 / layer.scale
        # Most tokens have the same score, so that it is the best that an early token sees.
        values[:, 2, 0] = 64 * load.random.choice(
            [1, 2, 4, 5], INPUT_VOCAB, p=[0.05, 0.05, 0.85, 0.05]
        )
        values[:, 3] = load.normal(INPUT_VOCAB, size)
        table = _exact(load, values.reshape(INPUT_VOCAB, -1))
        return lambda ids, positions, attend: attend(
            *ops.split_heads(ops.take_rows(table, ids), (2, 1, 1), size)
        )

    return Case(f"scores from {-5 * step:,} to {5 * step:,}", 2 * size, build, layer)
