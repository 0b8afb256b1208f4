"""A matrix as runs of rows, each in its own format, for products and embedding lookups."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from engine_openvino._nodes import concat
from engine_openvino._openvino import Node, opset


class Run(NamedTuple):
    values: Node
    """The stored rows, followed by the nodes that unpack them to float32."""
    input_order: NDArray[np.int32] | None = None
    """As in `PackedValues`."""


Matrix: TypeAlias = list[Run]


def product(x: Node, matrix: Matrix) -> Node:
    parts = []
    for values, order in matrix:
        inputs = x if order is None else opset.gather(x, order, 1)
        parts.append(opset.matmul(inputs, values, transpose_a=False, transpose_b=True))
    return concat(parts, -1)


def rows_at(ids: Node, matrix: Matrix) -> Node:
    if len(matrix) == 1:
        return _rows_of_run(ids, matrix[0])
    result, start = None, 0
    for run in matrix:
        count = run.values.shape[0]
        rows = _rows_of_run(opset.clamp(opset.subtract(ids, np.int32(start)), 0, count - 1), run)
        reached = opset.unsqueeze(opset.greater_equal(ids, np.int32(start)), 1)
        result = rows if result is None else opset.select(reached, rows, result)
        start += count
    return result


def _rows_of_run(ids: Node, run: Run) -> Node:
    rows = opset.gather(run.values, ids, 0)
    return rows if run.input_order is None else opset.gather(rows, run.input_order.argsort(), 1)
