"""`engine.contract.Ops`, `LatentOps` and `ExpertOps`, which record a graph."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from engine.contract import Activation, Weight
from engine_native import _kernels
from engine_native._estimate import SENSITIVE_ROLES
from engine_native._experts import RecordingExperts
from engine_native._graph import Parameter, Role, Value, record, record_like, record_on, require
from engine_native._kernels import Axis, Index
from engine_native._lora import RecordingLora, Slots
from engine_native._primitives import RecordingPrimitives


class RecordingOps(RecordingPrimitives, RecordingExperts, RecordingLora):
    """A step's token ids and positions are an `Index`, and its logit rows `Axis.logit_rows`."""

    def constant(self, weight: Weight) -> Parameter:
        return Parameter(weight, Role.FLOATS)

    def matrix(self, weight: Weight) -> Parameter:
        sensitive = weight.role in SENSITIVE_ROLES
        return Parameter(weight, Role.SENSITIVE_MATRIX if sensitive else Role.MATRIX)

    def head_matrices(self, weight: Weight) -> Parameter:
        return Parameter(weight, Role.MATRIX)

    def embedding(self, ids: Index, matrix: Parameter) -> Value:
        return record("embedding", matrix.weight.shape[1], ids, matrix)

    def linear(self, x: Value, matrix: Parameter, bias: Parameter | None) -> Value:
        rows, columns = matrix.weight.shape
        require(x.width == columns, f"{matrix.weight.name} on {x.width} columns")
        return record("linear", rows, x, matrix, bias)

    def head_linear(self, x: Value, matrices: Parameter) -> Value:
        heads, rows, columns = matrices.weight.shape
        require(x.row_shape == (heads, columns), f"{matrices.weight.name} on {x.row_shape}")
        return replace(record("head_linear", heads * rows, x, matrices), head_size=rows)

    def rms_norm(self, x: Value, weight: Parameter, eps: float) -> Value:
        require(weight.weight.shape == (x.last_axis,), "a norm whose weight has a different width")
        return record_like(x, "rms_norm", weight, float(eps))

    def add_rms_norm(
        self, x: Value, residual: Value, weight: Parameter, eps: float
    ) -> tuple[Value, Value]:
        total = self.add(x, residual)
        return self.rms_norm(total, weight, eps), total

    def layer_norm(self, x: Value, weight: Parameter, bias: Parameter, eps: float) -> Value:
        require(weight.weight.shape == (x.width,), "a layer norm of part of a row")
        return record_like(x, "layer_norm", weight, bias, float(eps))

    def split_heads(self, x: Value, counts: Sequence[int], head_size: int) -> Sequence[Value]:
        widths = [count * head_size for count in counts]
        require(sum(widths) == x.width, "heads that do not fill their tensor")
        offsets = accumulate(widths[:-1], initial=x.offset)
        return [Value(x.node, *span, head_size) for span in zip(offsets, widths, strict=True)]

    def rope(self, q: Value, k: Value, cos: Value, sin: Value) -> tuple[Value, Value]:
        def rotated(x: Value) -> Value:
            require(cos.width == sin.width <= (x.head_size or 0), "a rope wider than its heads")
            return record_like(x, "rope", cos, sin, x.head_size)

        return rotated(q), rotated(k)

    def activation(self, x: Value, kind: Activation) -> Value:
        return record_like(x, "activation", _kernels.Activation[kind])

    def gated_activation(self, x: Value, kind: Activation) -> Value:
        require(x.head_size is None, "a gated activation of heads")
        return record("gated_activation", x.width // 2, x, _kernels.Activation[kind])

    def add(self, a: Value, b: Value) -> Value:
        require(a.width == b.width, "a sum of different widths")
        return record_like(a, "add", b)

    def scale(self, x: Value, factor: float) -> Value:
        return record_like(x, "scale", float(factor))

    def softcap(self, x: Value, cap: float) -> Value:
        return record_like(x, "softcap", float(cap))

    def take_rows(self, x: Value | Parameter | Slots, rows: Index | Axis) -> Value | Slots:
        if isinstance(x, Slots):
            require(rows is Axis.logit_rows, "take_rows of LoRA slots except at the logit rows")
            return Slots(Axis.logit_rows)
        if isinstance(x, Parameter):
            require(isinstance(rows, Index), "take_rows of a table at the logit rows")
            return record("table_rows", x.weight.shape[1], rows, x)
        require(
            rows is Axis.logit_rows and x.node.axis is Axis.tokens,
            "take_rows of an activation except at the logit rows",
        )
        return replace(record_on(Axis.logit_rows, "logit_rows", x.width, x), head_size=x.head_size)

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
        gate_up.role = down.role = Role.MATRIX
        chosen = self.top_k_mask(router_logits, top_k)
        weights = self.binary(self.softmax(router_logits), chosen, "multiply")
        if renormalize:
            weights = self.binary(weights, self.sum(weights), "divide")
        rows, routing = self.dispatch(x, weights, top_k)
        inner = self.gated_activation(self.expert_linear(rows, routing, gate_up, None), kind)
        return self.combine(self.expert_linear(inner, routing, down, None), routing)
