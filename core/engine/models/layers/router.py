"""Chooses each token's experts, and weighs them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

from engine.contract import PrimitiveOps
from engine.models.layers.parts import Parts

Tensor = TypeVar("Tensor")

# Subtracted from the scores of the groups that were not chosen. Minus infinity times 0 is NaN.
_RULED_OUT = 1e9


@dataclass(frozen=True, kw_only=True)
class Router:
    name: str
    count: int
    top_k: int
    renormalize: bool = True
    """The weights of the chosen experts are divided by their sum plus `eps`."""
    eps: float = 1e-20
    scores: Literal["softmax", "sigmoid"] = "softmax"
    bias: bool = False
    choice_bias: str | None = None
    """The name of a vector that is added to the scores for the choice, but not for the weights."""
    groups: int = 1
    top_groups: int = 1
    """Experts are chosen within so many groups, each scored by the sum of its best two."""
    scale: float = 1.0

    def __post_init__(self) -> None:
        eligible = self.count // self.groups * self.top_groups
        if self.count % self.groups or not 0 < self.top_k <= eligible <= self.count:
            raise ValueError(f"{self.top_k} of {self.count} experts cannot be chosen this way.")

    @property
    def is_plain(self) -> bool:
        """Whether `ExpertOps.experts` routes as it does."""
        chosen_by_score = self.choice_bias is None and self.top_groups == self.groups
        return self.scores == "softmax" and chosen_by_score and self.scale == 1

    def logits(self, parts: Parts[Tensor]) -> Callable[[Tensor], Tensor]:
        stored = parts.projection(self.name, self.count, parts.width, self.bias)
        return parts.linear(stored.as_router())

    def weights(self, parts: Parts[Tensor]) -> Callable[[Tensor], Tensor]:
        """Float32 `[T, count]`, 0 for the experts that are not chosen."""
        ops, linear, choice_bias = parts.primitives, self.logits(parts), None
        if self.choice_bias:
            choice_bias = ops.float32_constant(parts.take(self.choice_bias, self.count))

        def route(x: Tensor) -> Tensor:
            logits = ops.to_float32(linear(x))
            softmax = self.scores == "softmax"
            scores = ops.softmax(logits) if softmax else ops.unary(logits, "sigmoid")
            choice = scores if choice_bias is None else ops.binary(scores, choice_bias, "add")
            if self.top_groups < self.groups:
                choice = self._within_top_groups(ops, choice)
            weights = ops.binary(scores, ops.top_k_mask(choice, self.top_k), "multiply")
            if self.renormalize:
                total = ops.binary(ops.sum(weights), self.eps, "add")
                weights = ops.binary(weights, total, "divide")
            return weights if self.scale == 1 else ops.binary(weights, self.scale, "multiply")

        return route

    def _within_top_groups(self, ops: PrimitiveOps[Tensor], scores: Tensor) -> Tensor:
        grouped = ops.reshape(scores, [self.groups, self.count // self.groups])
        best_two = ops.sum(ops.binary(grouped, ops.top_k_mask(grouped, 2), "multiply"))
        chosen = ops.top_k_mask(ops.reshape(best_two, [self.groups]), self.top_groups)
        penalty = ops.binary(ops.binary(chosen, -1.0, "add"), _RULED_OUT, "multiply")
        kept = ops.binary(grouped, ops.reshape(penalty, [self.groups, 1]), "add")
        return ops.reshape(kept, [self.count])
