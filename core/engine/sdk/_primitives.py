"""The reference for the ops that 1.1 added. Core also runs it for a plugin that lacks them."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from engine.contract import Binary, Unary, Weight
from engine.sdk._routing import SparseRouting

_UNARY: dict[Unary, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
    "exp": torch.exp,
    "log": torch.log,
    "rsqrt": torch.rsqrt,
}
_BINARY: dict[Binary, Callable[[Tensor, Any], Tensor]] = {
    "add": torch.add,
    "multiply": torch.mul,
    "divide": torch.div,
    # Unlike `minimum` and `maximum` these take numbers too.
    "minimum": lambda a, b: a.clamp(max=b),
    "maximum": lambda a, b: a.clamp(min=b),
}


class Placement(Protocol):
    """Where tensors go, and in which precision. A `TorchDevice` is one."""

    @property
    def torch_device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...


def placed(weight: Weight, dtype: torch.dtype, device: torch.device) -> Tensor:
    # Always a copy: a tensor that still maps its file would change with that file.
    return weight.read().to(dtype, memory_format=torch.contiguous_format, copy=True).to(device)


class TorchPrimitives:
    """`PrimitiveOps`, `RoutedExpertOps` and `LatentOps`. Routing syncs with the host."""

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
        if kind in ("minimum", "maximum") and not isinstance(b, Tensor):
            largest = torch.finfo(a.dtype).max  # torch refuses a bound beyond it.
            b = max(-largest, min(b, largest))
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
        routing = SparseRouting(weights, top_k)
        return routing.rows(x), routing

    def expert_linear(self, x: Tensor, routing: Any, matrices: Any, bias: Tensor | None) -> Tensor:
        product: Tensor = routing.linear(x, matrices, bias)
        return product

    def combine(self, x: Tensor, routing: Any) -> Tensor:
        total: Tensor = routing.combine(x)
        return total

    def head_matrices(self, weight: Weight) -> Any:
        return self.__placed(weight, self.__placement.dtype)

    def head_linear(self, x: Tensor, matrices: Any) -> Tensor:
        return torch.bmm(x.transpose(0, 1), matrices.mT).transpose(0, 1)

    def __placed(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        return placed(weight, dtype, self.__placement.torch_device)
