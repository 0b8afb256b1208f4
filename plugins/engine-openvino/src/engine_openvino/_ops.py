"""A model's operations as OpenVINO nodes, in the patterns that its compiler fuses."""

from collections.abc import Callable, Sequence

import numpy as np

from engine.contract import Activation, Weight, WorkerConfig
from engine_openvino import _experts, _lora, _matrix, _weights
from engine_openvino._experts import Experts, Routing
from engine_openvino._matrix import Matrix
from engine_openvino._nodes import reshape, shape_of_row, split
from engine_openvino._openvino import Node, opset
from engine_openvino._primitives import Primitives

_ACTIVATIONS: dict[Activation, Callable[[Node], Node]] = {
    "silu": opset.swish,
    "gelu": lambda x: opset.gelu(x, "erf"),
    "gelu_tanh": lambda x: opset.gelu(x, "tanh"),
    "relu": opset.relu,
}


class GraphOps(Primitives):
    """`engine.contract.Ops`, with those for experts, latent attention and LoRA.

    The graph is in float32, and only its first axis is dynamic.
    """

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config

    def constant(self, weight: Weight) -> Node:
        if weight.role == "experts" and len(weight.shape) == 3:
            return self.expert_matrices(weight)
        return self.float32_constant(weight)

    def matrix(self, weight: Weight) -> Matrix:
        return _weights.matrix(weight, self._config)

    def embedding(self, ids: Node, matrix: Matrix) -> Node:
        return _matrix.rows_at(ids, matrix)

    def linear(self, x: Node, matrix: Matrix, bias: Node | None) -> Node:
        product = _matrix.product(x, matrix)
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
        parts = split(x, [count * head_size for count in counts])
        return [reshape(part, n, head_size) for part, n in zip(parts, counts, strict=True)]

    def rope(self, q: Node, k: Node, cos: Node, sin: Node) -> tuple[Node, Node]:
        return _rotate(q, cos, sin), _rotate(k, cos, sin)

    def activation(self, x: Node, kind: Activation) -> Node:
        return _ACTIVATIONS[kind](x)

    def gated_activation(self, x: Node, kind: Activation) -> Node:
        gate, up = split(x, [shape_of_row(x)[-1] // 2] * 2)
        return opset.multiply(self.activation(gate, kind), up)

    def add(self, a: Node, b: Node) -> Node:
        return opset.add(a, b)

    def scale(self, x: Node, factor: float) -> Node:
        # OpenVINO would fold a constant factor into the preceding matrix, and widen that to
        # float32. `min(rows, 1)` is always 1, but is not a constant to its compiler.
        rows = opset.convert(opset.gather(opset.shape_of(x), 0, 0), np.float32)
        one = opset.minimum(rows, np.float32(1))
        return opset.multiply(x, opset.multiply(one, np.float32(factor)))

    def softcap(self, x: Node, cap: float) -> Node:
        return self.scale(opset.tanh(self.scale(x, 1 / cap)), cap)

    def take_rows(self, x: Node, rows: Node) -> Node:
        return opset.gather(x, rows, 0)

    def lora_target(self, name: str, inputs: int, outputs: Sequence[int]) -> _lora.Target:
        assert self._config.model.lora is not None
        return _lora.target(self._config.model.lora, name, inputs, outputs)

    def add_lora(self, y: Node, x: Node, target: _lora.Target, slots: Node) -> Node:
        return _lora.add(y, x, target, slots)

    def expert_matrices(self, weight: Weight) -> Experts:
        return _experts.matrices(weight, self._config)

    def dispatch(self, x: Node, weights: Node, top_k: int) -> tuple[Node, Routing]:
        return _experts.dispatch(x, weights, top_k)

    def expert_linear(
        self, x: Node, routing: Routing, matrices: Experts, bias: Node | None
    ) -> Node:
        product = _experts.product(x, routing, matrices)
        return (
            product if bias is None else opset.add(product, self.take_rows(bias, routing.experts))
        )

    def combine(self, x: Node, routing: Routing) -> Node:
        return _experts.combine(x, routing)

    def experts(
        self,
        x: Node,
        router_logits: Node,
        gate_up: Node,
        down: Node,
        top_k: int,
        renormalize: bool,
        kind: Activation,
    ) -> Node:
        x, routing = self.dispatch(x, self.softmax(router_logits), top_k)
        if renormalize:
            weights = opset.divide(routing.weights, self.sum(routing.weights))
            routing = routing._replace(weights=weights)
        x = self.gated_activation(self.expert_linear(x, routing, gate_up, None), kind)
        return self.combine(self.expert_linear(x, routing, down, None), routing)

    def head_matrices(self, weight: Weight) -> Node:
        return self.float32_constant(weight)

    def head_linear(self, x: Node, matrices: Node) -> Node:
        by_head = opset.transpose(x, [1, 0, 2])
        product = opset.matmul(by_head, matrices, transpose_a=False, transpose_b=True)
        return opset.transpose(product, [1, 0, 2])


def _rotate(x: Node, cos: Node, sin: Node) -> Node:
    (heads, head_size), (width,) = shape_of_row(x), shape_of_row(cos)
    # The fused kernel takes [batch, heads, length, head_size], so each token is a batch of one.
    x, cos, sin = (
        reshape(x, heads, 1, head_size),
        reshape(cos, 1, 1, width),
        reshape(sin, 1, 1, width),
    )
    x, *kept = split(x, [width, head_size - width]) if width < head_size else [x]
    first, second = split(x, [width // 2] * 2)
    rotated_half = opset.concat([opset.multiply(second, np.float32(-1)), first], -1)
    x = opset.add(opset.multiply(x, cos), opset.multiply(rotated_half, sin))
    return reshape(opset.concat([x, *kept], -1) if kept else x, heads, head_size)
