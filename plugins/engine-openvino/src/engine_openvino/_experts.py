"""Mixtures of experts, on a row for each token and chosen expert, sorted by expert."""

from typing import NamedTuple, TypeAlias

import numpy as np

from engine.contract import Weight, WorkerConfig
from engine_openvino import _matrix, _memory, _packed, _weights
from engine_openvino._matrix import Matrix
from engine_openvino._nodes import concat, reshape, shape_of_row
from engine_openvino._openvino import Node, grouped_matmul, opset, search_sorted

Experts: TypeAlias = Node | tuple[Node, Node] | list[Matrix]
"""An `[E, out, in]` for the GatherMatmul kernel, two that add up to it, or each expert's matrix.

That kernel takes float32, or integers of one format. Anything else it would widen to float32.
Separate matrices cost some time for each expert, also for one that has no rows.
"""


class Routing(NamedTuple):
    weights: Node
    """`[T, top_k]`"""
    rows: Node
    """`[T * top_k]`: the row that each of those weights multiplies."""
    experts: Node
    """`[T * top_k]`: each row's expert, ascending."""
    ends: Node
    """`[E]`: where each expert's rows end."""


def matrices(weight: Weight, config: WorkerConfig) -> Experts:
    bits = _memory.quantization_bits(weight.role, config)
    if runs := _weights.kept_runs(weight, bits):
        stored, (_, rows, width) = runs[0].format, weight.shape
        if len(_packed.same_format(runs)) > 1 or stored.permuted or stored.codes == "e2m1":
            return [_packed.matrix(own, width) for own in _packed.cut(runs, rows)]
        return _packed.unpacked(runs, weight.shape)
    if bits is not None:
        return _weights.quantized(weight, bits)
    if config.dtype == "float32":
        return _weights.constant(weight.read().float())
    return _weights.int16_matrices(weight)


def dispatch(x: Node, weights: Node, top_k: int) -> tuple[Node, Routing]:
    (count,) = shape_of_row(weights)
    chosen_weights, chosen = opset.topk(weights, top_k, -1, "max", "none").outputs()
    pairs = opset.reshape(chosen, [-1], special_zero=False)
    size = opset.squeeze(opset.shape_of(pairs), [0])
    experts, order = opset.topk(pairs, size, 0, "min", "value").outputs()
    routing = Routing(
        weights=chosen_weights,
        rows=opset.topk(order, size, 0, "min", "value").output(1),
        experts=experts,
        ends=search_sorted(experts, np.arange(count, dtype=np.int32), right_mode=True),
    )
    return opset.gather(x, opset.divide(order, np.int32(top_k)), 0), routing


def product(x: Node, routing: Routing, experts: Experts) -> Node:
    if isinstance(experts, tuple):
        return opset.add(*(product(x, routing, term) for term in experts))
    if not isinstance(experts, list):
        return grouped_matmul(x, experts, routing.ends)
    starts = opset.pad(routing.ends, [1], [-1], "constant")
    parts = opset.variadic_split(x, 0, opset.subtract(routing.ends, starts)).outputs()
    return concat([_matrix.product(*pair) for pair in zip(parts, experts, strict=True)], 0)


def combine(x: Node, routing: Routing) -> Node:
    (top_k,), (width,) = shape_of_row(routing.weights), shape_of_row(x)
    x = reshape(opset.gather(x, routing.rows, 0), top_k, width)
    weights = reshape(routing.weights, top_k, 1)
    # A row that only pads top-k may have overflowed, and 0 * inf is NaN.
    x = opset.select(opset.equal(weights, np.float32(0)), np.float32(0), x)
    return opset.reduce_sum(opset.multiply(x, weights), [1], keep_dims=False)
