"""The MoE router: selects each token's top-k experts and computes their weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

from engine.contract import PrimitiveOps
from engine.models.layers.builder import Builder

Tensor = TypeVar("Tensor")

# Subtracted from the scores of groups that were not selected. With -inf, a product would be NaN.
_MASK_PENALTY = 1e9


@dataclass(frozen=True, kw_only=True)
class Router:
    name: str
    num_experts: int
    top_k: int
    renormalize: bool = True
    """`norm_topk_prob`: the top-k weights are divided by their sum plus `eps`."""
    eps: float = 1e-20
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    bias: bool = False
    correction_bias: str | None = None
    """The name of a bias, such as `e_score_correction_bias`, that affects selection only."""
    num_groups: int = 1
    top_k_groups: int = 1
    """`topk_group`: experts come from this many groups, ranked by the sum of their top 2 scores."""
    scale: float = 1.0

    def __post_init__(self) -> None:
        eligible = self.num_experts // self.num_groups * self.top_k_groups
        if self.num_experts % self.num_groups or not 0 < self.top_k <= eligible <= self.num_experts:
            raise ValueError(
                f"it cannot select {self.top_k} of {self.num_experts} experts from "
                f"{self.top_k_groups} of {self.num_groups} groups."
            )

    @property
    def is_softmax_top_k(self) -> bool:
        """Whether it is a plain softmax and top-k, which is the routing of `ExpertOps.experts`."""
        unbiased = self.correction_bias is None and self.top_k_groups == self.num_groups
        return self.scoring_func == "softmax" and unbiased and self.scale == 1

    def logits(self, builder: Builder[Tensor]) -> Callable[[Tensor], Tensor]:
        stored = builder.projection(self.name, self.num_experts, builder.hidden_size, self.bias)
        return builder.linear(stored.as_router())

    def weights(self, builder: Builder[Tensor]) -> Callable[[Tensor], Tensor]:
        """Dense routing weights: float32 `[T, num_experts]`, 0 outside the top k."""
        ops, linear, correction_bias = builder.primitives, self.logits(builder), None
        if self.correction_bias:
            correction_bias = ops.float32_constant(
                builder.take(self.correction_bias, self.num_experts)
            )

        def route(x: Tensor) -> Tensor:
            logits = ops.to_float32(linear(x))
            softmax = self.scoring_func == "softmax"
            scores = ops.softmax(logits) if softmax else ops.unary(logits, "sigmoid")
            choice = (
                scores if correction_bias is None else ops.binary(scores, correction_bias, "add")
            )
            if self.top_k_groups < self.num_groups:
                choice = self._group_limited(ops, choice)
            weights = ops.binary(scores, ops.top_k_mask(choice, self.top_k), "multiply")
            if self.renormalize:
                total = ops.binary(ops.sum(weights), self.eps, "add")
                weights = ops.binary(weights, total, "divide")
            return weights if self.scale == 1 else ops.binary(weights, self.scale, "multiply")

        return route

    def _group_limited(self, ops: PrimitiveOps[Tensor], scores: Tensor) -> Tensor:
        grouped = ops.reshape(scores, [self.num_groups, self.num_experts // self.num_groups])
        group_scores = ops.sum(ops.binary(grouped, ops.top_k_mask(grouped, 2), "multiply"))
        chosen = ops.top_k_mask(ops.reshape(group_scores, [self.num_groups]), self.top_k_groups)
        penalty = ops.binary(ops.binary(chosen, -1.0, "add"), _MASK_PENALTY, "multiply")
        kept = ops.binary(grouped, ops.reshape(penalty, [self.num_groups, 1]), "add")
        return ops.reshape(kept, [self.num_experts])
