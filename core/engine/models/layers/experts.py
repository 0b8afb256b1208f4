"""Mixture of experts (MoE). Tensor parallelism gives each rank a slice of every expert."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import TypeVar, cast

from engine._errors import ModelError
from engine.contract import ExpertOps, Feature, Weight
from engine.models.checkpoints.weights import reshaped, sliced, transposed
from engine.models.ladder.experts import ExpertWeights, routed_experts, stack_of
from engine.models.layers.builder import Builder, Projection, fused
from engine.models.layers.layer import ForwardContext, Layer, LayerFn
from engine.models.layers.mlp import Gated, Mlp, Nonlinearity
from engine.models.layers.router import Router

Tensor = TypeVar("Tensor")


@dataclass(frozen=True, kw_only=True)
class Experts:
    """The routed experts' MLPs, stored one by one or as stacked 3D tensors."""

    name: str
    size: int
    activation: Nonlinearity
    names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    """The projections' names, if experts are stored one by one."""
    bias: bool = False
    stacks_transposed: bool = False
    """A stack may be `[E, in, out]`."""
    interleaved: bool = False
    """In a stack, the rows of the gate and of `up` alternate."""

    def mix(
        self, builder: Builder[Tensor], router: Router, width: int
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """A function from tokens and routing weights to this rank's partial sum."""
        activate = self.activation.build(builder, len(builder.shard.span(self.size)))
        return routed_experts(
            builder, self.weights(builder, router.num_experts, width), activate, router.top_k
        )

    def weights(self, builder: Builder[Tensor], count: int, width: int) -> ExpertWeights:
        one_by_one = builder.has(f"{self.name}.0.{self.names[-1]}.weight")
        experts = (self._one_by_one if one_by_one else self._from_stacks)(builder, count, width)
        span = builder.shard.span(self.size)
        # Neither gets an origin, since no op applies LoRA to experts.
        return ExpertWeights(
            [fused(*(up.slice_outputs(span) for up in ups)) for *ups, _ in experts],
            [builder.row_shard(down, span)._replace(origin=None) for *_, down in experts],
        )

    def _one_by_one(
        self, builder: Builder[Tensor], count: int, width: int
    ) -> list[list[Projection]]:
        shapes = [(self.size, width)] * self.activation.inputs + [(width, self.size)]
        return [
            [
                builder.projection(f"{self.name}.{expert}.{name}", *shape, self.bias)
                for name, shape in zip(self.names, shapes, strict=True)
            ]
            for expert in range(count)
        ]

    def _from_stacks(
        self, builder: Builder[Tensor], count: int, width: int
    ) -> list[list[Projection]]:
        inputs, size = self.activation.inputs, self.size
        up_name = "gate_up_proj" if inputs == 2 else "up_proj"
        ups = self._unstacked(builder, f"{self.name}.{up_name}", count, inputs * size, width)
        downs = self._unstacked(builder, f"{self.name}.down_proj", count, width, size)

        def split(up: Projection) -> list[Projection]:
            if self.interleaved:
                return [up.select_outputs(range(first, 2 * size, 2)) for first in (0, 1)]
            return up.split([size] * inputs)

        return [[*split(up), down] for up, down in zip(ups, downs, strict=True)]

    def _unstacked(
        self, builder: Builder[Tensor], name: str, count: int, outputs: int, inputs: int
    ) -> list[Projection]:
        def slices(stack: Weight) -> list[Weight]:
            return [
                reshaped(sliced(stack, range(e, e + 1)), *stack.shape[1:]) for e in range(count)
            ]

        if not self.stacks_transposed:
            stack = builder.take(name, count, outputs, inputs)
        else:
            try:
                stack = transposed(builder.take(name, count, inputs, outputs))
            except ModelError:  # A re-saved checkpoint may have the other layout.
                stack = builder.take(name, count, outputs, inputs)
        biases = slices(builder.take(f"{name}_bias", count, outputs)) if self.bias else None
        return [
            Projection(item, biases[e] if biases else None) for e, item in enumerate(slices(stack))
        ]


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts(Layer):
    router: Router
    experts: Experts
    shared: Mlp | None = None
    """An expert that every token passes through."""
    shared_gate: str | None = None
    """The name of a one-output projection, whose sigmoid multiplies the shared expert."""

    def requires(self, features: Set[Feature]) -> set[Feature]:
        needs = (
            {Feature.EXPERTS}
            if self._fits_fused_op
            else {Feature.ROUTED_EXPERTS, Feature.PRIMITIVES}
        )
        if self.shared_gate:
            needs.add(Feature.PRIMITIVES)
        return needs | (self.shared.requires(features) if self.shared else set())

    def build(self, builder: Builder[Tensor]) -> LayerFn[Tensor]:
        routed, shared = self._routed(builder), self._shared(builder)

        def run(x: Tensor, context: ForwardContext[Tensor]) -> Tensor:
            result = routed(x)
            return builder.all_reduce(
                result if shared is None else builder.ops.add(result, shared(x))
            )

        return run

    @property
    def _fits_fused_op(self) -> bool:
        gated = isinstance(self.experts.activation, Gated)
        return self.router.is_softmax_top_k and gated and not self.experts.bias

    def _routed(self, builder: Builder[Tensor]) -> Callable[[Tensor], Tensor]:
        """This rank's partial sum of the routed experts."""
        router, activation = self.router, self.experts.activation
        if Feature.EXPERTS not in builder.features or not self._fits_fused_op:
            route, mix = (
                router.weights(builder),
                self.experts.mix(builder, router, builder.hidden_size),
            )
            return lambda x: mix(x, route(x))
        assert isinstance(activation, Gated)
        weights = self.experts.weights(builder, router.num_experts, builder.hidden_size)
        up, down = (builder.ops.constant(stack_of(side)) for side in (weights.ups, weights.downs))
        ops, logits = cast("ExpertOps[Tensor]", builder.ops), router.logits(builder)
        settings = router.top_k, router.renormalize, activation.kind
        return lambda x: ops.experts(x, logits(x), up, down, *settings)

    def _shared(self, builder: Builder[Tensor]) -> Callable[[Tensor], Tensor] | None:
        if self.shared is None:
            return None
        mlp = self.shared.build_partial(builder)
        if self.shared_gate is None:
            return mlp
        stored = builder.projection(self.shared_gate, 1, builder.hidden_size)
        gate, ops = builder.linear(stored.as_router()), builder.primitives
        return lambda x: ops.binary(mlp(x), ops.unary(gate(x), "sigmoid"), "multiply")
