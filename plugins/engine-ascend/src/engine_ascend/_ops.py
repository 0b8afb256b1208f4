"""The operations of a model that torch-npu has a fused operator for."""

import logging

import torch
from torch import Tensor

from engine import sdk
from engine.contract import Activation
from engine_ascend._device import NpuDevice

logger = logging.getLogger("engine.ascend")


class NpuOps(sdk.TorchOps):
    device: NpuDevice

    def __init__(self, device: NpuDevice) -> None:
        super().__init__(device)
        self._logged: set[str] = set()

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        normed: Tensor = self.device.operators.npu_rms_norm(x, weight, eps)[0]
        return normed

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        normed, _, total = self.device.operators.npu_add_rms_norm(x, residual, weight, eps)
        return normed, total

    def rope(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        heads, width = q.shape[1], cos.shape[1]
        if width >= 896 or heads >= 1000:
            self._log_plain(f"Rotating {heads} heads of {width} channels")
            return super().rope(q, k, cos, sin)
        cos, sin = cos[None, :, None], sin[None, :, None]
        return self._rotate(q, cos, sin), self._rotate(k, cos, sin)

    def gated_activation(self, x: Tensor, kind: Activation) -> Tensor:
        if kind != "silu":
            self._log_plain(f"The gated activation {kind}")
            return super().gated_activation(x, kind)
        gated: Tensor = self.device.operators.npu_swiglu(x.contiguous())
        return gated

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        width = cos.shape[-1]
        part = x[None, :, :, :width].contiguous()
        rotated: Tensor = self.device.operators.npu_rotary_mul(part, cos, sin)[0]
        return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], dim=-1)

    def _log_plain(self, what: str) -> None:
        if what not in self._logged and self.device.config.rank == 0:
            self._logged.add(what)
            logger.info("%s runs in plain torch: no fused operator takes it.", what)
