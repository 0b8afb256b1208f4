"""`engine.contract.PrimitiveOps`, which record a graph. Every activation is float32 already."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import prod

from engine.contract import Binary, Unary, Weight
from engine_native import _kernels
from engine_native._graph import Broadcast, Parameter, Role, Value, record, record_like, require


class RecordingPrimitives:
    def float32_constant(self, weight: Weight) -> Parameter:
        return Parameter(weight, Role.FLOATS)

    def to_float32(self, x: Value) -> Value:
        return x

    def to_activation_dtype(self, x: Value) -> Value:
        return x

    def reshape(self, x: Value, row_shape: Sequence[int]) -> Value:
        require(
            len(row_shape) in (1, 2) and min(row_shape) > 0 and prod(row_shape) == x.width,
            f"rows of {x.row_shape} as {tuple(row_shape)}",
        )
        return replace(x, head_size=row_shape[1] if len(row_shape) == 2 else None)

    def narrow(self, x: Value, start: int, size: int) -> Value:
        require(0 <= start < start + size <= x.last_axis, "a slice outside its tensor")
        head_size, runs = x.head_size and size, x.width // x.last_axis
        if runs == 1:
            return Value(x.node, x.offset + start, size, head_size)
        return replace(record("narrow", runs * size, x, x.last_axis, start), head_size=head_size)

    def concat(self, parts: Sequence[Value]) -> Value:
        def joined(a: Value, b: Value) -> Value:
            require(a.row_shape[:-1] == b.row_shape[:-1], "a concatenation of different heads")
            both = record("concat", a.width + b.width, a, b, a.width // a.last_axis)
            return replace(both, head_size=a.head_size and a.last_axis + b.last_axis)

        return reduce(joined, parts)

    def unary(self, x: Value, kind: Unary) -> Value:
        return record_like(x, "unary", _kernels.Unary[kind])

    def binary(self, a: Value, b: Value | Parameter | float, kind: Binary) -> Value:
        operation = _kernels.Binary[kind]
        if isinstance(b, Value):
            return record_like(a, "binary", b, operation, _broadcast(a, b.row_shape))
        if isinstance(b, Parameter):
            return record_like(a, "binary_constant", b, operation, _broadcast(a, b.weight.shape))
        return record_like(a, "binary_number", float(b), operation)

    def sum(self, x: Value) -> Value:
        sums = record("sum", x.width // x.last_axis, x, x.last_axis)
        return replace(sums, head_size=x.head_size and 1)

    def softmax(self, x: Value) -> Value:
        return record_like(x, "softmax", x.last_axis)

    def top_k_mask(self, x: Value, k: int) -> Value:
        require(0 <= k <= x.last_axis, f"the top {k} of {x.last_axis}")
        return record_like(x, "top_k_mask", x.last_axis, k)


def _broadcast(a: Value, shape: tuple[int, ...]) -> Broadcast:
    heads, size = (1, 1, *shape)[-2:]
    require(
        len(shape) <= len(a.row_shape)
        and heads in (1, a.width // a.last_axis)
        and size in (1, a.last_axis),
        f"an elementwise operation on {a.row_shape} and {shape}",
    )
    if heads * size in (1, a.width):
        return Broadcast(run=a.width, stride=0, repeats=heads * size == 1)
    return Broadcast(run=a.last_axis, stride=0 if heads == 1 else size, repeats=size == 1)
