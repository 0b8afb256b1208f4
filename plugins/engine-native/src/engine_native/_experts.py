"""`engine.contract.RoutedExpertOps`, which record a graph. csrc/routing.h has the rows' order."""

from typing import NamedTuple

from engine.contract import Weight
from engine_native._graph import Parameter, Role, Value, record, record_on, require
from engine_native._kernels import Axis


class Routing(NamedTuple):
    chosen_weights: Value
    """`[T, top_k]`"""
    experts: int


class RecordingExperts:
    _routing: Routing | None = None
    """A program holds one routing at a time."""

    def expert_matrices(self, weight: Weight) -> Parameter:
        return Parameter(weight, Role.MATRIX)

    def dispatch(self, x: Value, weights: Value, top_k: int) -> tuple[Value, Routing]:
        require(x.node.axis is weights.node.axis is not Axis.pairs, "a dispatch of mismatched rows")
        require(0 < top_k <= weights.width, f"{top_k} of {weights.width} experts")
        self._routing = Routing(record("route", top_k, weights), weights.width)
        return record_on(Axis.pairs, "dispatch", x.width, x), self._routing

    def expert_linear(
        self, x: Value, routing: Routing, matrices: Parameter, bias: Parameter | None
    ) -> Value:
        self._check(x, routing)
        experts, rows, columns = matrices.weight.shape
        require(
            (experts, columns) == (routing.experts, x.width)
            and (bias is None or bias.weight.shape == (experts, rows)),
            f"{matrices.weight.name} for {routing.experts} experts on {x.width} columns",
        )
        # The kernel gathers the tokens' rows itself, which saves a copy.
        if x.node.op == "dispatch" and x.width == x.node.width:
            (x,) = x.node.arguments
        return record_on(Axis.pairs, "expert_linear", rows, x, matrices, bias)

    def combine(self, x: Value, routing: Routing) -> Value:
        self._check(x, routing)
        weights = routing.chosen_weights
        return record_on(weights.node.axis, "combine", x.width, x, weights)

    def _check(self, x: Value, routing: Routing) -> None:
        require(x.node.axis is Axis.pairs, "experts on rows that were not dispatched")
        require(routing is self._routing, "two routings to experts at once")
