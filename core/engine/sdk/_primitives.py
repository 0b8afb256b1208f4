"""The reference for the ops that 1.1 added. Core also runs it for a plugin that lacks them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from engine.contract import Binary, Unary, Weight

_UNARY: dict[Unary, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
    "exp": torch.exp,
    "log": torch.log,
    "rsqrt": torch.rsqrt,
}
_BINARY: dict[Binary, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "multiply": torch.mul,
    "divide": torch.div,
    "minimum": torch.minimum,
    "maximum": torch.maximum,
}


class Placement(Protocol):
    """Where tensors go, and in which precision. A `TorchDevice` is one."""

    @property
    def torch_device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...


class Routing(NamedTuple):
    """Pairs of a token and an expert, sorted by expert."""

    order: Tensor
    """[T * top_k]: where each pair lies in `weights`, flattened."""
    weights: Tensor
    """[T, top_k]"""
    experts: list[int]
    """Those that some token chose."""
    counts: list[int]
    """How many tokens chose each of them."""


class TorchPrimitives:
    """`PrimitiveOps`, `RoutedExpertOps` and `LatentOps`. Routing waits for the device."""

    def __init__(self, placement: Placement) -> None:
        self.__placement = placement

    def float32_constant(self, weight: Weight) -> Tensor:
        return self.__placed(weight, torch.float32)

    def to_float32(self, x: Tensor) -> Tensor:
        return x.float()

    def to_activation_dtype(self, x: Tensor) -> Tensor:
        return x.to(self.__placement.dtype)

    def reshape(self, x: Tensor, row_shape: Sequence[int]) -> Tensor:
        return x.reshape(x.shape[0], *row_shape)

    def narrow(self, x: Tensor, start: int, size: int) -> Tensor:
        return x.narrow(-1, start, size)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.to(parts[0].dtype) for part in parts], dim=-1)

    def unary(self, x: Tensor, kind: Unary) -> Tensor:
        return _UNARY[kind](x)

    def binary(self, a: Tensor, b: Tensor | float, kind: Binary) -> Tensor:
        if not isinstance(b, Tensor):
            b = torch.full((), b, dtype=torch.float32, device=a.device)
        return _BINARY[kind](a, b).to(a.dtype)

    def sum(self, x: Tensor) -> Tensor:
        return x.sum(-1, keepdim=True)

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def top_k_mask(self, x: Tensor, k: int) -> Tensor:
        return torch.zeros_like(x).scatter_(-1, x.topk(k).indices, 1)

    def expert_matrices(self, weight: Weight) -> Any:
        return self.__placed(weight, self.__placement.dtype)

    def dispatch(self, x: Tensor, weights: Tensor, top_k: int) -> tuple[Tensor, Any]:
        chosen = weights.topk(top_k)
        experts, order = chosen.indices.flatten().sort(stable=True)
        used, counts = torch.stack(experts.unique_consecutive(return_counts=True)).tolist()
        return x[order // top_k], Routing(order, chosen.values, used, counts)

    def expert_linear(self, x: Tensor, routing: Any, matrices: Any, bias: Tensor | None) -> Tensor:
        return torch.cat(
            [
                functional.linear(rows, matrices[expert], None if bias is None else bias[expert])
                for expert, rows in zip(routing.experts, x.split(routing.counts), strict=True)
            ]
        )

    def combine(self, x: Tensor, routing: Any) -> Tensor:
        weights = routing.weights.unsqueeze(2)
        rows = x.new_empty(x.shape).index_copy_(0, routing.order, x).unflatten(0, weights.shape[:2])
        return (rows.masked_fill_(weights == 0, 0) * weights).sum(1).to(x.dtype)

    def head_matrices(self, weight: Weight) -> Any:
        return self.__placed(weight, self.__placement.dtype)

    def head_linear(self, x: Tensor, matrices: Any) -> Tensor:
        return torch.bmm(x.transpose(0, 1), matrices.mT).transpose(0, 1)

    def __placed(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        # Always a copy: a tensor that still maps its file would change with that file.
        on_host = weight.read().to(dtype, memory_format=torch.contiguous_format, copy=True)
        return on_host.to(self.__placement.torch_device)
