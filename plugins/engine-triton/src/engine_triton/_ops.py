"""The operations that have a kernel here. Dense matrix products stay with the vendor's BLAS."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine import sdk
from engine.contract import Activation
from engine_triton._kernels import rows
from engine_triton._kernels.experts import expert_linear


class _Routing(NamedTuple):
    """Row `t * top_k + i` belongs to token t and its i-th expert. The host reads none of this."""

    weights: Tensor
    """[T, top_k]"""
    order: Tensor
    """[T * top_k]: the rows, sorted by expert."""
    starts: Tensor
    """[E + 1]: where in `order` each expert's begin."""


class TritonOps(sdk.TorchOps):
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rows.rms_norm(x, None, weight, eps)[0]

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return rows.rms_norm(x, residual, weight, eps)

    def rope(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rows.rope(q, k, cos, sin)

    def gated_activation(self, x: Tensor, kind: Activation) -> Tensor:
        return rows.gated_activation(x, kind)

    def experts(
        self,
        x: Tensor,
        router_logits: Tensor,
        gate_up: Tensor,
        down: Tensor,
        top_k: int,
        renormalize: bool,
        kind: Activation,
    ) -> Tensor:
        x, routing = self.dispatch(x, router_logits.float().softmax(-1), top_k)
        if renormalize:
            routing.weights.div_(routing.weights.sum(-1, keepdim=True))
        inner = self.gated_activation(self.expert_linear(x, routing, gate_up, None), kind)
        return self.combine(self.expert_linear(inner, routing, down, None), routing)

    def dispatch(self, x: Tensor, weights: Tensor, top_k: int) -> tuple[Tensor, Any]:
        largest, chosen = weights.topk(top_k)
        experts, order = chosen.flatten().sort()
        every = torch.arange(weights.shape[1] + 1, device=x.device)
        starts = torch.searchsorted(experts, every, out_int32=True)
        return x.repeat(1, top_k).view(-1, x.shape[1]), _Routing(largest, order, starts)

    def expert_linear(self, x: Tensor, routing: Any, matrices: Any, bias: Tensor | None) -> Tensor:
        return expert_linear(x, matrices, bias, routing.order, routing.starts)

    def combine(self, x: Tensor, routing: Any) -> Tensor:
        weights: Tensor = routing.weights.unsqueeze(2)
        weighted: Tensor = x.unflatten(0, weights.shape[:2]) * weights
        # A token may have fewer than top_k experts. The others may overflow, and 0 * inf is NaN.
        return weighted.masked_fill_(weights == 0, 0).sum(1).to(x.dtype)
