"""A model's operations as OpenVINO nodes, in the patterns that its compiler fuses."""

from collections.abc import Callable, Sequence

import numpy as np

from engine.contract import Activation, Weight, WorkerConfig
from engine_openvino import _weights
from engine_openvino._openvino import Node, opset, ov

_ACTIVATIONS: dict[Activation, Callable[[Node], Node]] = {
    "silu": opset.swish,
    "gelu": lambda x: opset.gelu(x, "erf"),
    "gelu_tanh": lambda x: opset.gelu(x, "tanh"),
    "relu": opset.relu,
}


class GraphOps:
    """`engine.contract.Ops`. The graph is in float32, and only its first axis is dynamic."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config

    def constant(self, weight: Weight) -> Node:
        return _weights.constant(weight.read().float())

    def matrix(self, weight: Weight) -> Node:
        """The stored matrix, followed by the nodes that unpack it to float32."""
        config = self._config
        if config.quantization is None:
            return _weights.float_matrix(weight, config.dtype)
        # The embedding and the head suffer most from 4 bits.
        if config.quantization == "int8" or weight.shape[0] == config.model.vocab_size:
            return _weights.int8_matrix(weight)
        return _weights.int4_matrix(weight)

    def embedding(self, ids: Node, matrix: Node) -> Node:
        return self.take_rows(matrix, ids)

    def linear(self, x: Node, matrix: Node, bias: Node | None) -> Node:
        product = opset.matmul(x, matrix, transpose_a=False, transpose_b=True)
        return product if bias is None else opset.add(product, bias)

    def rms_norm(self, x: Node, weight: Node, eps: float) -> Node:
        mean_square = opset.reduce_mean(opset.power(x, np.float32(2)), [-1], keep_dims=True)
        root = opset.sqrt(opset.add(mean_square, np.float32(eps)))
        return opset.multiply(opset.multiply(x, opset.power(root, np.float32(-1))), weight)

    def add_rms_norm(self, x: Node, residual: Node, weight: Node, eps: float) -> tuple[Node, Node]:
        total = opset.add(x, residual)
        return self.rms_norm(total, weight, eps), total

    def layer_norm(self, x: Node, weight: Node, bias: Node, eps: float) -> Node:
        normal = opset.mvn(x, [-1], normalize_variance=True, eps=eps, eps_mode="inside_sqrt")
        return opset.add(opset.multiply(normal, weight), bias)

    def split_heads(self, x: Node, counts: Sequence[int], head_size: int) -> Sequence[Node]:
        parts = _split(x, [count * head_size for count in counts])
        return [reshape(part, n, head_size) for part, n in zip(parts, counts, strict=True)]

    def rope(self, q: Node, k: Node, cos: Node, sin: Node) -> tuple[Node, Node]:
        return _rotate(q, cos, sin), _rotate(k, cos, sin)

    def activation(self, x: Node, kind: Activation) -> Node:
        return _ACTIVATIONS[kind](x)

    def gated_activation(self, x: Node, kind: Activation) -> Node:
        gate, up = _split(x, [_row_shape(x)[-1] // 2] * 2)
        return opset.multiply(self.activation(gate, kind), up)

    def add(self, a: Node, b: Node) -> Node:
        return opset.add(a, b)

    def scale(self, x: Node, factor: float) -> Node:
        return opset.multiply(x, np.float32(factor))

    def softcap(self, x: Node, cap: float) -> Node:
        return self.scale(opset.tanh(self.scale(x, 1 / cap)), cap)

    def take_rows(self, x: Node, rows: Node) -> Node:
        return opset.gather(x, rows, 0)


def reshape(x: Node, *row_shape: int) -> Node:
    """`x` as `[T, *row_shape]`. It replaces a reshape before it, since each node costs time."""
    if (source := output(x).get_node()).get_type_name() == "Reshape":
        x = source.input_value(0)
    if _row_shape(x) == row_shape:
        return x
    return opset.reshape(x, [-1, *row_shape], special_zero=False)


def _rotate(x: Node, cos: Node, sin: Node) -> Node:
    (heads, head_size), (width,) = _row_shape(x), _row_shape(cos)
    # The fused kernel takes [batch, heads, length, head_size], so each token is a batch of one.
    x, cos, sin = (
        reshape(x, heads, 1, head_size),
        reshape(cos, 1, 1, width),
        reshape(sin, 1, 1, width),
    )
    x, *kept = _split(x, [width, head_size - width]) if width < head_size else [x]
    first, second = _split(x, [width // 2] * 2)
    turned = opset.concat([opset.multiply(second, np.float32(-1)), first], -1)
    x = opset.add(opset.multiply(x, cos), opset.multiply(turned, sin))
    return reshape(opset.concat([x, *kept], -1) if kept else x, heads, head_size)


def _split(x: Node, sizes: list[int]) -> list[Node]:
    return list(opset.variadic_split(x, len(_row_shape(x)), sizes).outputs())


def output(x: Node) -> Node:
    return x.output(0) if isinstance(x, ov.Node) else x


def _row_shape(x: Node) -> tuple[int, ...]:
    return tuple(size.get_length() for size in list(output(x).get_partial_shape())[1:])
