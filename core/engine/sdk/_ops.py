"""The reference for every operation of a model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from engine.contract import Activation, Weight
from engine.sdk._device import TorchDevice
from engine.sdk._lora import TorchLora
from engine.sdk._primitives import TorchPrimitives, placed
from engine.sdk._routing import DenseRouting

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
# torch 2.13 renamed it, and warns of the old name.
_all_gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor


class TorchOps(TorchPrimitives, TorchLora):
    """`engine.contract.Ops` in plain torch. A plugin overrides those that it has a kernel for.

    It has the optional ops too. Only the chosen experts are computed, unless a step has as many
    tokens as a bucket: it may then be captured or compiled, so every expert sees every token.

    A routing and a LoRA target are private. So override `dispatch`, `expert_linear` and `combine`
    together, and likewise `lora_target`, `add_lora` and `load_lora`.
    """

    def __init__(self, device: TorchDevice) -> None:
        TorchPrimitives.__init__(self, device)
        TorchLora.__init__(self, device)
        self.device = device

    def constant(self, weight: Weight) -> Tensor:
        return placed(weight, self.device.dtype, self.device.torch_device)

    def matrix(self, weight: Weight) -> Any:
        return self.constant(weight)

    def embedding(self, ids: Tensor, matrix: Any) -> Tensor:
        return self.take_rows(matrix, ids)

    def linear(self, x: Tensor, matrix: Any, bias: Tensor | None) -> Tensor:
        return functional.linear(x, matrix, bias)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x32 = x.float()
        return (x32 * torch.rsqrt((x32 * x32).mean(-1, keepdim=True) + eps)).to(x.dtype) * weight

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = x + residual
        return self.rms_norm(total, weight, eps), total

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def split_heads(self, x: Tensor, counts: Sequence[int], head_size: int) -> Sequence[Tensor]:
        return torch.split(x.view(x.shape[0], -1, head_size), list(counts), dim=1)

    def rope(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
        return _rotate(q, cos, sin), _rotate(k, cos, sin)

    def activation(self, x: Tensor, kind: Activation) -> Tensor:
        return _ACTIVATIONS[kind](x)

    def gated_activation(self, x: Tensor, kind: Activation) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return self.activation(gate, kind) * up

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def softcap(self, x: Tensor, cap: float) -> Tensor:
        return torch.tanh(x / cap) * cap

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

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
        # Not by `self.top_k_mask`: a subclass from 1.0 may mean something else by such a name.
        weights = router_logits.float().softmax(-1)
        if self.device.config.capabilities.static_shapes:
            weights = weights * _top_k_without_indices(weights, top_k).float()
        else:
            weights = weights * TorchPrimitives.top_k_mask(self, weights, top_k)
        weights = (weights / weights.sum(-1, keepdim=True) if renormalize else weights).to(x.dtype)
        if self.__may_be_bucketed(x):
            inner = functional.linear(x, gate_up.flatten(0, 1)).view(-1, gate_up.shape[1])
            inner = self.gated_activation(inner, kind).view(*weights.shape, -1)
            weights = weights.unsqueeze(2)
            # An expert that was not chosen may overflow, and 0 * inf is NaN.
            # Compared with tensors: XLA would make a Python number a float64.
            inner = torch.where(
                weights > torch.zeros_like(weights), inner * weights, torch.zeros_like(inner)
            )
            return torch.bmm(inner.transpose(0, 1), down.transpose(1, 2)).sum(0)
        chosen, tokens = weights.T.nonzero(as_tuple=True)
        used, counts = torch.stack(chosen.unique_consecutive(return_counts=True)).tolist()
        total = torch.zeros_like(x)
        for expert, rows in zip(used, tokens.split(counts), strict=True):
            inner = self.gated_activation(functional.linear(x[rows], gate_up[expert]), kind)
            total.index_add_(
                0, rows, functional.linear(inner, down[expert]) * weights[rows, expert, None]
            )
        return total

    def dispatch(self, x: Tensor, weights: Tensor, top_k: int) -> tuple[Tensor, Any]:
        if not self.__may_be_bucketed(x):
            return super().dispatch(x, weights, top_k)
        routing = DenseRouting(weights)
        return routing.rows(x), routing

    def embedding_shard(self, ids: Tensor, matrix: Any, first_id: int) -> Tensor:
        """It takes `len(matrix)`, so a subclass's packed matrix needs a length."""
        local = ids - first_id
        nearest = local.clamp(0, len(matrix) - 1)
        return self.embedding(nearest, matrix) * (local == nearest).unsqueeze(1)

    def all_reduce(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        distributed.all_reduce(x)
        return x

    def all_gather(self, x: Tensor, width: int) -> Tensor:
        ranks = self.device.config.world_size
        parts = x.new_empty(ranks * len(x), x.shape[1])
        _all_gather(parts, x.contiguous())
        return torch.cat(parts.chunk(ranks), dim=1)[:, :width]

    def __may_be_bucketed(self, x: Tensor) -> bool:
        capabilities = self.device.config.capabilities
        return capabilities.static_shapes or any(
            len(x) in (bucket.tokens, bucket.logit_rows) for bucket in capabilities.buckets
        )


def _top_k_without_indices(weights: Tensor, k: int) -> Tensor:
    """True at the k largest of each row, none of which is negative.

    Plugins with static shapes rely on `experts` having no 64-bit values, such as `topk`'s indices.
    """
    order = torch.arange(weights.shape[1], 0, -1, dtype=torch.int32, device=weights.device).float()
    zero, taken = weights.new_zeros(1), weights.new_full((1,), -1)
    for _ in range(k):
        ties = torch.where(weights == weights.amax(-1, keepdim=True), order, zero)
        weights = torch.where(ties == ties.amax(-1, keepdim=True), taken, weights)
    return weights < zero


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = cos.shape[-1]
    if width < x.shape[-1]:
        return torch.cat([_rotate(x[..., :width], cos, sin), x[..., width:]], dim=-1)
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin
