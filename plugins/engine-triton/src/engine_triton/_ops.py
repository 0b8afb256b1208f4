"""The operations that have a kernel here. Matrix products stay with the vendor's BLAS."""

from torch import Tensor

from engine import sdk
from engine.contract import Activation
from engine_triton._kernels import rows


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
