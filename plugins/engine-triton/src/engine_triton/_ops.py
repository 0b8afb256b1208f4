"""The operations that have a kernel here. Dense matmuls stay with the vendor's BLAS."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine import sdk
from engine.contract import Activation, Weight
from engine_triton._device import Gpu, SimulatedGpu
from engine_triton._formats import SCRATCH_VALUES
from engine_triton._kernels import experts, rows
from engine_triton._kernels.linear import linear
from engine_triton._kernels.packed import dequantize
from engine_triton._packing import Run, dequantized_rows, packed_runs

# The kernel dequantizes a matrix once for each tile of tokens. Past about this many tokens, it is
# cheaper to dequantize it once, for BLAS.
_MAX_FUSED_TOKENS = 256


@dataclass(frozen=True)
class _Quantized:
    runs: list[Run]

    def __len__(self) -> int:
        return sum(run.matrix.shape[0] for run in self.runs)


class TritonOps(sdk.TorchOps):
    device: Gpu | SimulatedGpu

    def constant(self, weight: Weight) -> Any:
        # `experts` gets its stacks from here.
        is_stack = weight.role == "experts" and len(weight.shape) == 3
        return self.expert_matrices(weight) if is_stack else super().constant(weight)

    def matrix(self, weight: Weight) -> Any:
        runs = packed_runs(weight, self.device)
        return _Quantized(runs) if runs else super().matrix(weight)

    def expert_matrices(self, weight: Weight) -> Any:
        runs = packed_runs(weight, self.device)
        return runs[0].matrix if runs else super().expert_matrices(weight)

    def embedding(self, ids: Tensor, matrix: Any) -> Tensor:
        if not isinstance(matrix, _Quantized):
            return super().embedding(ids, matrix)
        (run,) = matrix.runs
        return dequantize(run.matrix, ids.contiguous(), self.device.dtype)

    def linear(self, x: Tensor, matrix: Any, bias: Tensor | None) -> Tensor:
        if not isinstance(matrix, _Quantized):
            return super().linear(x, matrix, bias)
        if len(matrix.runs) == 1:
            return self._quantized_linear(x, matrix.runs[0], bias)
        out = torch.cat([self._quantized_linear(x, run, None) for run in matrix.runs], dim=1)
        return out if bias is None else out.add_(bias)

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
        gate_up: Any,
        down: Any,
        top_k: int,
        renormalize: bool,
        kind: Activation,
    ) -> Tensor:
        routing = experts.route(router_logits, top_k, softmax=True, renormalize=renormalize)
        inner = self.gated_activation(self.expert_linear(x, routing, gate_up, None), kind)
        return self.combine(self.expert_linear(inner, routing, down, None), routing)

    def dispatch(self, x: Tensor, weights: Tensor, top_k: int) -> tuple[Tensor, Any]:
        # A model may apply any op to these rows, so each needs a copy of its token.
        return x.repeat(1, top_k).view(-1, x.shape[1]), experts.route(weights, top_k)

    def expert_linear(self, x: Tensor, routing: Any, matrices: Any, bias: Tensor | None) -> Tensor:
        return linear(self.device.architecture, x, matrices, bias, routing)

    def combine(self, x: Tensor, routing: Any) -> Tensor:
        return experts.combine(x, routing)

    def _quantized_linear(self, x: Tensor, run: Run, bias: Tensor | None) -> Tensor:
        if run.input_order is not None:
            x = x.index_select(1, run.input_order)
        if len(x) <= _MAX_FUSED_TOKENS:
            return linear(self.device.architecture, x, run.matrix, bias)
        outputs, inputs = run.matrix.shape
        out = x.new_empty(len(x), outputs)
        # Whole tiles of BLAS, at aligned addresses.
        step = max(1, SCRATCH_VALUES // inputs // 128) * 128
        for start in range(0, outputs, step):
            stop = min(start + step, outputs)
            torch.mm(
                x, dequantized_rows(run.matrix, start, stop, x.dtype).T, out=out[:, start:stop]
            )
        return out if bias is None else out.add_(bias)
