"""Experts under any router: by the plugin's ops, by primitives, or by the torch reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeVar, cast

from engine.contract import Feature, RoutedExpertOps, Weight
from engine.models.checkpoints.weights import stacked
from engine.models.layers.parts import Parts, Projection

Tensor = TypeVar("Tensor")


@dataclass(frozen=True)
class ExpertWeights:
    """One rank's share of each expert's two projections."""

    ups: Sequence[Projection]
    downs: Sequence[Projection]


def stack_of(projections: Sequence[Projection]) -> Weight:
    return replace(stacked([projection.weight for projection in projections]), role="experts")


def routed_experts(
    parts: Parts[Tensor], weights: ExpertWeights, activate: Callable[[Tensor], Tensor], top_k: int
) -> Callable[[Tensor, Tensor], Tensor]:
    """From tokens and the router's float32 `[T, E]` weights to the weighted sum of experts."""
    if Feature.ROUTED_EXPERTS in parts.features:
        ops = cast("RoutedExpertOps[Tensor]", parts.ops)
    elif Feature.PRIMITIVES in parts.features:
        return _composed(parts, weights, activate, top_k)
    else:
        ops = cast("RoutedExpertOps[Tensor]", parts.primitives)  # The reference has both sets.

    def bias(projections: Sequence[Projection]) -> Tensor | None:
        biases = [projection.bias for projection in projections if projection.bias]
        return parts.ops.constant(stacked(biases)) if biases else None

    up, up_bias = ops.expert_matrices(stack_of(weights.ups)), bias(weights.ups)
    down, down_bias = ops.expert_matrices(stack_of(weights.downs)), bias(weights.downs)

    def run(x: Tensor, shares: Tensor) -> Tensor:
        rows, routing = ops.dispatch(x, shares, top_k)
        inner = activate(ops.expert_linear(rows, routing, up, up_bias))
        return ops.combine(ops.expert_linear(inner, routing, down, down_bias), routing)

    return run


def _composed(
    parts: Parts[Tensor], weights: ExpertWeights, activate: Callable[[Tensor], Tensor], top_k: int
) -> Callable[[Tensor, Tensor], Tensor]:
    """No primitive moves rows, so every expert runs on every token."""
    primitives = parts.primitives
    ups, downs = ([parts.linear(item) for item in side] for side in (weights.ups, weights.downs))

    def run(x: Tensor, shares: Tensor) -> Tensor:
        chosen = primitives.top_k_mask(shares, top_k)

        def weighted(expert: int) -> Tensor:
            # An expert that was not chosen gets zeros: it might overflow, and 0 * inf is NaN.
            own = primitives.binary(x, primitives.narrow(chosen, expert, 1), "multiply")
            result = downs[expert](activate(ups[expert](own)))
            return primitives.binary(result, primitives.narrow(shares, expert, 1), "multiply")

        return reduce(parts.ops.add, (weighted(expert) for expert in range(len(ups))))

    return run
