"""The last rung: the sdk's torch code in place of the ops that a plugin does not declare."""

from collections.abc import Sequence
from types import SimpleNamespace

from torch import Tensor

from engine.contract import Ops
from engine.models.checkpoints.weights import filled
from engine.sdk._primitives import TorchPrimitives


class TorchFallback(TorchPrimitives):
    """Returns contiguous tensors, since the kernels of a 1.0 plugin may assume them."""

    def __init__(self, ops: Ops[Tensor]) -> None:
        sample = ops.constant(filled("sample", 0, 1))
        super().__init__(SimpleNamespace(torch_device=sample.device, dtype=sample.dtype))

    def reshape(self, x: Tensor, row_shape: Sequence[int]) -> Tensor:
        return super().reshape(x, row_shape).contiguous()

    def narrow(self, x: Tensor, start: int, size: int) -> Tensor:
        return super().narrow(x, start, size).contiguous()
