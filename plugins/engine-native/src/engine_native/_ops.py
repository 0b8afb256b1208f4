"""`engine.contract.Ops` and `ExpertOps`, which record a graph."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from engine.contract import Activation, Weight
from engine_native import _kernels
from engine_native._graph import Node, Parameter, Role, Value, record, require
from engine_native._kernels import Axis, Index


class RecordingOps:
    """A step's token ids and positions are an `Index`, and its logit rows `Axis.logit_rows`."""

    def constant(self, weight: Weight) -> Parameter:
        return Parameter(weight, Role.FLOATS)

    def matrix(self, weight: Weight) -> Parameter:
        return Parameter(weight, Role.MATRIX)

    def embedding(self, ids: Index, matrix: Parameter) -> Value:
        matrix.role = Role.SENSITIVE_MATRIX
        return record("embedding", matrix.weight.shape[1], ids, matrix)

    def linear(self, x: Value, matrix: Parameter, bias: Parameter | None) -> Value:
        rows, columns = matrix.weight.shape
        require(x.width == columns, f"{matrix.weight.name} on {x.width} columns")
        return record("linear", rows, x, matrix, bias)

    def rms_norm(self, x: Value, weight: Parameter, eps: float) -> Value:
        require(weight.weight.shape == (x.head_size or x.width,), "a norm of another width")
        return _like(x, "rms_norm", weight, float(eps))

    def add_rms_norm(
        self, x: Value, residual: Value, weight: Parameter, eps: float
    ) -> tuple[Value, Value]:
        total = self.add(x, residual)
        return self.rms_norm(total, weight, eps), total

    def layer_norm(self, x: Value, weight: Parameter, bias: Parameter, eps: float) -> Value:
        require(weight.weight.shape == (x.width,), "a layer norm of part of a row")
        return _like(x, "layer_norm", weight, bias, float(eps))

    def split_heads(self, x: Value, counts: Sequence[int], head_size: int) -> Sequence[Value]:
        widths = [count * head_size for count in counts]
        require(sum(widths) == x.width, "heads that do not fill their tensor")
        offsets = accumulate(widths[:-1], initial=x.offset)
        return [Value(x.node, *span, head_size) for span in zip(offsets, widths, strict=True)]

    def rope(self, q: Value, k: Value, cos: Value, sin: Value) -> tuple[Value, Value]:
        def rotated(x: Value) -> Value:
            require(cos.width == sin.width <= (x.head_size or 0), "a rope wider than its heads")
            return _like(x, "rope", cos, sin, x.head_size)

        return rotated(q), rotated(k)

    def activation(self, x: Value, kind: Activation) -> Value:
        return _like(x, "activation", _kernels.Activation[kind])

    def gated_activation(self, x: Value, kind: Activation) -> Value:
        require(x.head_size is None, "a gated activation of heads")
        return record("gated_activation", x.width // 2, x, _kernels.Activation[kind])

    def add(self, a: Value, b: Value) -> Value:
        require(a.width == b.width, "a sum of different widths")
        return _like(a, "add", b)

    def scale(self, x: Value, factor: float) -> Value:
        return _like(x, "scale", float(factor))

    def softcap(self, x: Value, cap: float) -> Value:
        return _like(x, "softcap", float(cap))

    def take_rows(self, x: Value | Parameter, rows: Index | Axis) -> Value:
        if isinstance(x, Parameter):
            require(isinstance(rows, Index), "take_rows of a table at the logit rows")
            return record("table_rows", x.weight.shape[1], rows, x)
        require(
            rows is Axis.logit_rows and x.node.axis is Axis.tokens,
            "take_rows of an activation at other than the logit rows",
        )
        return Value(Node("logit_rows", x.width, Axis.logit_rows, (x,)), 0, x.width, x.head_size)

    def experts(
        self,
        x: Value,
        router_logits: Value,
        gate_up: Parameter,
        down: Parameter,
        top_k: int,
        renormalize: bool,
        kind: Activation,
    ) -> Value:
        count, width, inner = down.weight.shape
        require(
            gate_up.weight.shape == (count, 2 * inner, width)
            and (router_logits.width, x.width) == (count, width)
            and 0 < top_k <= count,
            f"{top_k} of {count} experts with these shapes",
        )
        gate_up.role = down.role = Role.MATRIX
        protect_matrix_behind(router_logits)
        settings = top_k, bool(renormalize), _kernels.Activation[kind]
        return record("experts", width, x, router_logits, gate_up, down, *settings)


def protect_matrix_behind(logits: Value) -> None:
    """Marks the matrix that these logits come from as sensitive."""
    node = logits.node
    while node.op != "linear" and len(node.inputs) == 1:
        (node,) = node.inputs
    if node.op == "linear":
        node.arguments[1].role = Role.SENSITIVE_MATRIX


def _like(x: Value, op: str, *arguments: object) -> Value:
    return replace(record(op, x.width, x, *arguments), head_size=x.head_size)
