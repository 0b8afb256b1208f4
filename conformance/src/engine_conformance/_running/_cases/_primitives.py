"""Cases for `PrimitiveOps`."""

from collections.abc import Callable
from typing import Any, get_args

import numpy as np

from engine.contract import Binary, Feature, Unary
from engine_conformance._running._cases._synthetic import INPUT_VOCAB, Case, Compute, Loader
from engine_conformance._running._reference import Array

_HEADS, _SIZE = 3, 20
"""Neither is a power of two, which a kernel has to mask."""
_WIDTH = _HEADS * _SIZE
_ROWS, _BY_HEAD = (_WIDTH,), (_HEADS, _SIZE)

Values = Callable[[Loader], Array]


def _normal(load: Loader) -> Array:
    return load.normal(INPUT_VOCAB, _WIDTH)


def _with(*extremes: float) -> Values:
    def values(load: Loader) -> Array:
        table = _normal(load)
        table[:, : len(extremes)] = extremes
        return load.random.permuted(table, axis=1)

    return values


def _spread(least: float, most: float) -> Values:
    return lambda load: np.exp(
        load.random.uniform(np.log(least), np.log(most), (INPUT_VOCAB, _WIDTH))
    )


def _ranks(width: int, first: int) -> Values:
    """Distinct whole numbers, which even bfloat16 holds exactly."""
    ordered = np.tile(np.arange(first, first + width), (INPUT_VOCAB, 1))
    return lambda load: load.random.permuted(ordered, axis=1)


def _case(name: str, build: Callable[[Loader], Compute], width: int = _WIDTH) -> Case:
    return Case(name, width, build, requires=(Feature.PRIMITIVES,))


def _of(name: str, values: Values, of_rows: Callable[[Any, Any], Any], width: int = _WIDTH) -> Case:
    """`of_rows(ops, x)`, where x has the tokens' rows of these values."""

    def build(load: Loader) -> Compute:
        ops, table = load.ops, load.constant(values(load))
        return lambda ids, positions, attend: of_rows(ops, ops.take_rows(table, ids))

    return _case(name, build, width)


def _unary(kind: Unary, values: Values, factor: float = 1) -> Case:
    return _of(kind, values, lambda ops, x: ops.scale(ops.unary(x, kind), factor))


def _binary(kind: Binary, shape: tuple[int, ...], operand: str, of: tuple[int, ...] = ()) -> Case:
    """`a` has the row shape `shape`, and `b`, unless it is a number, the row shape `of`."""

    def build(load: Loader) -> Compute:
        ops, table, b = load.ops, load.table(_WIDTH), -0.75
        # Away from 0, to divide by.
        values = load.random.uniform(0.5, 2, (INPUT_VOCAB, *of)) * load.random.choice([-1, 1], of)
        if operand.endswith("activation"):
            b = load.constant(values.reshape(INPUT_VOCAB, -1))
        elif operand != "number":
            b = load.place(operand, values[0])

        def compute(ids: Any, positions: Any, attend: Any) -> Any:
            x, other = ops.take_rows(table, ids), b
            if operand.endswith("activation"):
                other = ops.reshape(ops.take_rows(b, ids), of)
                other = ops.to_float32(other) if operand.startswith("float32") else other
            result = ops.binary(ops.reshape(x, shape), other, kind)
            # x is used again, as no op may change its arguments.
            return ops.add(ops.reshape(result, _ROWS), ops.scale(x, 0.25))

        return compute

    return _case(f"{kind} of rows {list(shape)} and {operand} {list(of)}", build)


def _float32(load: Loader) -> Compute:
    """Sums near 300, where 16 bits cannot hold the fraction that matters."""
    ops, table = load.ops, load.table(_WIDTH)
    large = load.place("float32_constant", 300 + load.normal(_WIDTH))

    def compute(ids: Any, positions: Any, attend: Any) -> Any:
        x = ops.take_rows(table, ids)
        total = ops.binary(ops.binary(ops.to_float32(x), large, "add"), x, "add")
        return ops.to_activation_dtype(ops.binary(total, -300.0, "add"))

    return compute


def _large_or_zero(load: Loader) -> Array:
    values: Array = _normal(load) * np.repeat([1000, 1, 0], _SIZE)
    return values


def _l2_norm(ops: Any, x: Any) -> Any:
    """The squares of one head overflow float16, and another head is all zeros."""
    x = ops.to_float32(ops.reshape(x, _BY_HEAD))
    squares = ops.binary(ops.sum(ops.binary(x, x, "multiply")), 1e-6, "add")
    normal = ops.binary(x, ops.unary(squares, "rsqrt"), "multiply")
    return ops.scale(ops.reshape(ops.to_activation_dtype(normal), _ROWS), 4.0)


def _long_sum(ops: Any, x: Any) -> Any:
    return ops.scale(ops.binary(ops.narrow(x, 0, _WIDTH), ops.sum(x), "add"), 1 / 256)


def _softmax_of_heads(ops: Any, x: Any) -> Any:
    shares = ops.to_activation_dtype(ops.softmax(ops.to_float32(ops.reshape(x, _BY_HEAD))))
    return ops.scale(ops.reshape(shares, _ROWS), 8.0)


def _close_top_k(ops: Any, x: Any) -> Any:
    """Of values that are all equal in 16 bits."""
    close = ops.binary(ops.binary(ops.to_float32(x), 2.0**-18, "multiply"), 1.0, "add")
    mask = ops.top_k_mask(ops.reshape(close, _BY_HEAD), 2)
    return ops.reshape(ops.to_activation_dtype(mask), _ROWS)


def _tied_top_k(ops: Any, x: Any) -> Any:
    """Any of the tied values may be chosen, so only their number and their sum count."""
    mask = ops.top_k_mask(x, 6)
    total = ops.binary(ops.sum(ops.binary(x, mask, "multiply")), ops.sum(mask), "add")
    return ops.scale(ops.binary(x, total, "add"), 0.5)


def _ties(load: Loader) -> Array:
    return load.random.permuted(
        np.tile(np.repeat([1, 0, -1], [4, 26, 30]), (INPUT_VOCAB, 1)), axis=1
    )


def _rearranged(ops: Any, x: Any) -> Any:
    heads = ops.reshape(ops.concat([ops.narrow(x, 7, 53), ops.narrow(x, 0, 7)]), _BY_HEAD)
    pieces = [ops.narrow(heads, 13, 7), ops.narrow(heads, 0, 1), ops.narrow(heads, 1, 12)]
    regrouped = ops.reshape(ops.concat(pieces), (5, 12))
    return ops.reshape(ops.narrow(ops.narrow(regrouped, 1, 10), 2, 8), (40,))


def _views(load: Loader) -> Compute:
    """What `narrow` gives need not be contiguous, and goes to the ops of 1.0."""
    ops, table = load.ops, load.table(160)
    matrix = load.matrix(load.normal(32, 64, deviation=1 / 8))
    of_row, of_head = load.constant(load.normal(32)), load.constant(load.normal(16))

    def compute(ids: Any, positions: Any, attend: Any) -> Any:
        x = ops.take_rows(table, ids)
        heads = ops.narrow(ops.reshape(x, (2, 80)), 24, 16)
        _, second = ops.split_heads(ops.narrow(x, 8, 64), (2, 2), 16)
        pieces = [
            ops.linear(ops.narrow(x, 40, 64), matrix, None),
            ops.rms_norm(ops.narrow(x, 5, 32), of_row, 1e-6),
            ops.gated_activation(ops.narrow(x, 96, 64), "silu"),
            ops.reshape(ops.add(ops.rms_norm(heads, of_head, 1e-6), second), (32,)),
        ]
        return ops.concat(pieces)

    return compute


PRIMITIVES = (
    _unary("sigmoid", _with(-30000, -100, -12, 12, 100, 30000), factor=4),
    _unary("softplus", _with(-30000, -100, -12, 12, 25, 100), factor=1 / 4),
    _unary("exp", _with(-30000, -100), factor=1 / 4),
    _unary("log", _spread(1e-4, 3e4)),
    _unary("rsqrt", _spread(0.02, 1e3)),
    *(_binary(kind, _ROWS, "number") for kind in get_args(Binary)),
    *(_binary(kind, _ROWS, "activation", _ROWS) for kind in get_args(Binary)),
    _binary("add", _ROWS, "constant", _ROWS),
    _binary("divide", _ROWS, "float32 activation", (1,)),
    _binary("multiply", _BY_HEAD, "constant", (_SIZE,)),
    _binary("maximum", _BY_HEAD, "constant", _BY_HEAD),
    _binary("multiply", _BY_HEAD, "float32_constant", (_HEADS, 1)),
    _binary("divide", _BY_HEAD, "activation", (_HEADS, 1)),
    _binary("minimum", _BY_HEAD, "activation", (1, _SIZE)),
    _case("to_float32 and float32_constant", _float32),
    _of("an L2 norm of heads in float32", _large_or_zero, _l2_norm),
    _of("sum of 1100 columns", lambda load: load.normal(INPUT_VOCAB, 1100) + 1, _long_sum),
    _of("softmax near 200", _ranks(_WIDTH, 170), lambda ops, x: ops.scale(ops.softmax(x), 8.0)),
    _of("softmax of heads", _with(-30000), _softmax_of_heads),
    _of("top 8 of 256 negatives", _ranks(256, -256), lambda ops, x: ops.top_k_mask(x, 8), 256),
    _of("top 2 of heads in float32", _ranks(_WIDTH, 0), _close_top_k),
    _of("top 6 with ties", _ties, _tied_top_k),
    _of("reshape, narrow and concat", _normal, _rearranged, 40),
    _case("narrowed tensors in other ops", _views, 128),
)
