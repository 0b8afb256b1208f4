"""Routed experts, on the plugin's grouped ops, on primitives, or on the torch fallback."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeVar, cast

from engine.contract import Feature, RoutedExpertOps, Weight
from engine.models.checkpoints.weights import stacked
from engine.models.layers.builder import Builder, Projection

Tensor = TypeVar("Tensor")


@dataclass(frozen=True)
class ExpertWeights:
    """One rank's shard of each expert's up and down projections."""

    ups: Sequence[Projection]
    downs: Sequence[Projection]


def stack_of(projections: Sequence[Projection]) -> Weight:
    return replace(stacked([projection.weight for projection in projections]), role="experts")


def routed_experts(
    builder: Builder[Tensor],
    weights: ExpertWeights,
    activate: Callable[[Tensor], Tensor],
    top_k: int,
) -> Callable[[Tensor, Tensor], Tensor]:
    """A function from tokens and float32 `[T, E]` routing weights to the experts' weighted sum."""
    if Feature.ROUTED_EXPERTS in builder.features:
        ops = cast("RoutedExpertOps[Tensor]", builder.ops)
    elif Feature.PRIMITIVES in builder.features:
        return _dense_experts(builder, weights, activate, top_k)
    else:
        ops = cast("RoutedExpertOps[Tensor]", builder.primitives)  # `TorchFallback` has these too.

    def bias(projections: Sequence[Projection]) -> Tensor | None:
        biases = [projection.bias for projection in projections if projection.bias]
        return builder.ops.constant(stacked(biases)) if biases else None

    up, up_bias = ops.expert_matrices(stack_of(weights.ups)), bias(weights.ups)
    down, down_bias = ops.expert_matrices(stack_of(weights.downs)), bias(weights.downs)

    def run(x: Tensor, routing_weights: Tensor) -> Tensor:
        rows, routing = ops.dispatch(x, routing_weights, top_k)
        inner = activate(ops.expert_linear(rows, routing, up, up_bias))
        return ops.combine(ops.expert_linear(inner, routing, down, down_bias), routing)

    return run


def _dense_experts(
    builder: Builder[Tensor],
    weights: ExpertWeights,
    activate: Callable[[Tensor], Tensor],
    top_k: int,
) -> Callable[[Tensor, Tensor], Tensor]:
    """No primitive gathers rows, so every expert runs on every token."""
    primitives = builder.primitives
    ups, downs = ([builder.linear(item) for item in side] for side in (weights.ups, weights.downs))

    def run(x: Tensor, routing_weights: Tensor) -> Tensor:
        chosen = primitives.top_k_mask(routing_weights, top_k)

        def weighted(expert: int) -> Tensor:
            # An expert that was not chosen gets zeros: it might overflow, and 0 * inf is NaN.
            own = primitives.binary(x, primitives.narrow(chosen, expert, 1), "multiply")
            result = downs[expert](activate(ups[expert](own)))
            return primitives.binary(
                result, primitives.narrow(routing_weights, expert, 1), "multiply"
            )

        return reduce(builder.ops.add, (weighted(expert) for expert in range(len(ups))))

    return run
