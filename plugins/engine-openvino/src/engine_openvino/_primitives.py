"""`engine.contract.PrimitiveOps` as OpenVINO nodes."""

from collections.abc import Callable, Sequence

import numpy as np

from engine.contract import Binary, Unary, Weight
from engine_openvino import _nodes, _weights
from engine_openvino._openvino import Node, opset

_UNARY: dict[Unary, Callable[[Node], Node]] = {
    "sigmoid": opset.sigmoid,
    "softplus": opset.softplus,
    "exp": opset.exp,
    "log": opset.log,
    "rsqrt": lambda x: opset.power(opset.sqrt(x), np.float32(-1)),
}
_BINARY: dict[Binary, Callable[[Node, Node], Node]] = {
    "add": opset.add,
    "multiply": opset.multiply,
    "divide": opset.divide,
    "minimum": opset.minimum,
    "maximum": opset.maximum,
}


class Primitives:
    """These are declared only where all activations are float32."""

    def float32_constant(self, weight: Weight) -> Node:
        return _weights.constant(weight.read().float())

    def to_float32(self, x: Node) -> Node:
        return x

    def to_activation_dtype(self, x: Node) -> Node:
        return x

    def reshape(self, x: Node, row_shape: Sequence[int]) -> Node:
        return _nodes.reshape(x, *row_shape)

    def narrow(self, x: Node, start: int, size: int) -> Node:
        return _nodes.narrow(x, start, size)

    def concat(self, parts: Sequence[Node]) -> Node:
        return _nodes.concat(list(parts), -1)

    def unary(self, x: Node, kind: Unary) -> Node:
        return _UNARY[kind](x)

    def binary(self, a: Node, b: Node | float, kind: Binary) -> Node:
        return _BINARY[kind](a, np.float32(b) if isinstance(b, int | float) else b)

    def sum(self, x: Node) -> Node:
        return opset.reduce_sum(x, [-1], keep_dims=True)

    def softmax(self, x: Node) -> Node:
        return opset.softmax(x, -1)

    def top_k_mask(self, x: Node, k: int) -> Node:
        chosen = opset.topk(x, k, -1, "max", "none").output(1)
        zeros = opset.broadcast(np.float32(0), opset.shape_of(x))
        ones = opset.broadcast(np.float32(1), opset.shape_of(chosen))
        return opset.scatter_elements_update(zeros, chosen, ones, -1)
