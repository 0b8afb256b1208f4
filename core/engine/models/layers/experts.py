"""A mixture of experts. Each rank holds a part of every expert."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import TypeVar, cast

from engine._errors import ModelError
from engine.contract import ExpertOps, Feature, Weight
from engine.models.checkpoints.weights import cut, reshaped, transposed
from engine.models.ladder.experts import ExpertWeights, routed_experts, stack_of
from engine.models.layers.layer import ForwardContext, Layer, Run
from engine.models.layers.mlp import Gated, Mlp, Nonlinearity
from engine.models.layers.parts import Parts, Projection, fused
from engine.models.layers.router import Router

Tensor = TypeVar("Tensor")


@dataclass(frozen=True, kw_only=True)
class Experts:
    """The experts' own MLPs, stored one by one, or stacked as transformers holds them."""

    name: str
    size: int
    activation: Nonlinearity
    names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    """Of the projections of an expert that is stored by itself."""
    bias: bool = False
    stacks_transposed: bool = False
    """A stack may be `[E, in, out]`."""
    interleaved: bool = False
    """In a stack, the rows of the gate and of `up` alternate."""

    def mix(
        self, parts: Parts[Tensor], router: Router, width: int
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """From tokens and the router's weights to this rank's term of the sum."""
        activate = self.activation.build(parts, len(parts.shard.span(self.size)))
        return routed_experts(
            parts, self.weights(parts, router.count, width), activate, router.top_k
        )

    def weights(self, parts: Parts[Tensor], count: int, width: int) -> ExpertWeights:
        apart = parts.has(f"{self.name}.0.{self.names[-1]}.weight")
        experts = (self._one_by_one if apart else self._from_stacks)(parts, count, width)
        span = parts.shard.span(self.size)
        # Neither side has an origin: no op adds an adapter to an expert's rows.
        return ExpertWeights(
            [fused(*(up.outputs(span) for up in ups)) for *ups, _ in experts],
            [parts.addend(down, span)._replace(origin=None) for *_, down in experts],
        )

    def _one_by_one(self, parts: Parts[Tensor], count: int, width: int) -> list[list[Projection]]:
        shapes = [(self.size, width)] * self.activation.inputs + [(width, self.size)]
        return [
            [
                parts.projection(f"{self.name}.{expert}.{name}", *shape, self.bias)
                for name, shape in zip(self.names, shapes, strict=True)
            ]
            for expert in range(count)
        ]

    def _from_stacks(self, parts: Parts[Tensor], count: int, width: int) -> list[list[Projection]]:
        inputs, size = self.activation.inputs, self.size
        up_name = "gate_up_proj" if inputs == 2 else "up_proj"
        ups = self._unstacked(parts, f"{self.name}.{up_name}", count, inputs * size, width)
        downs = self._unstacked(parts, f"{self.name}.down_proj", count, width, size)

        def split(up: Projection) -> list[Projection]:
            if self.interleaved:
                return [up.outputs_at(range(first, 2 * size, 2)) for first in (0, 1)]
            return up.split([size] * inputs)

        return [[*split(up), down] for up, down in zip(ups, downs, strict=True)]

    def _unstacked(
        self, parts: Parts[Tensor], name: str, count: int, outputs: int, inputs: int
    ) -> list[Projection]:
        def slices(stack: Weight) -> list[Weight]:
            return [reshaped(cut(stack, range(e, e + 1)), *stack.shape[1:]) for e in range(count)]

        if not self.stacks_transposed:
            stack = parts.take(name, count, outputs, inputs)
        else:
            try:
                stack = transposed(parts.take(name, count, inputs, outputs))
            except ModelError:  # Saved again, they may be the other way round.
                stack = parts.take(name, count, outputs, inputs)
        biases = slices(parts.take(f"{name}_bias", count, outputs)) if self.bias else None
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
    """The name of a projection to one number, whose sigmoid multiplies the shared expert."""

    def requires(self, features: Set[Feature]) -> set[Feature]:
        needs = (
            {Feature.EXPERTS} if self._is_plain else {Feature.ROUTED_EXPERTS, Feature.PRIMITIVES}
        )
        if self.shared_gate:
            needs.add(Feature.PRIMITIVES)
        return needs | (self.shared.requires(features) if self.shared else set())

    def build(self, parts: Parts[Tensor]) -> Run[Tensor]:
        routed, shared = self._routed(parts), self._shared(parts)

        def run(x: Tensor, step: ForwardContext[Tensor]) -> Tensor:
            result = routed(x)
            return parts.summed(result if shared is None else parts.ops.add(result, shared(x)))

        return run

    @property
    def _is_plain(self) -> bool:
        gated = isinstance(self.experts.activation, Gated)
        return self.router.is_plain and gated and not self.experts.bias

    def _routed(self, parts: Parts[Tensor]) -> Callable[[Tensor], Tensor]:
        """This rank's term of the sum."""
        router, activation = self.router, self.experts.activation
        if Feature.EXPERTS not in parts.features or not self._is_plain:
            route, mix = router.weights(parts), self.experts.mix(parts, router, parts.width)
            return lambda x: mix(x, route(x))
        assert isinstance(activation, Gated)
        weights = self.experts.weights(parts, router.count, parts.width)
        up, down = (parts.ops.constant(stack_of(side)) for side in (weights.ups, weights.downs))
        ops, logits = cast("ExpertOps[Tensor]", parts.ops), router.logits(parts)
        settings = router.top_k, router.renormalize, activation.kind
        return lambda x: ops.experts(x, logits(x), up, down, *settings)

    def _shared(self, parts: Parts[Tensor]) -> Callable[[Tensor], Tensor] | None:
        if self.shared is None:
            return None
        mlp = self.shared.addend(parts)
        if self.shared_gate is None:
            return mlp
        stored = parts.projection(self.shared_gate, 1, parts.width)
        gate, ops = parts.linear(stored.as_router()), parts.primitives
        return lambda x: ops.binary(mlp(x), ops.unary(gate(x), "sigmoid"), "multiply")
