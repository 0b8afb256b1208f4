"""The reference ops, with faster paths for float32 on a CPU."""

import os

import torch
from torch import Tensor
from torch.nn import functional

from engine.contract import Activation
from engine.cpu._lora import CpuLoraOps
from engine.sdk import TorchDevice, TorchOps

# Up to this many tokens, a product is bound by memory bandwidth.
_MAX_MEMORY_BOUND_TOKENS = 48
_TILE_ROWS = 32
# oneDNN, and torch around it, keep a kernel for each number of tokens and shape of matrix. Their
# default 1,024 take over 600 MB, and a step needs only a few.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}


class CpuOps(CpuLoraOps):
    def linear(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        if x.shape[0] > _MAX_MEMORY_BOUND_TOKENS or matrix.shape[0] % _TILE_ROWS:
            y: Tensor = torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")
            return y
        # A plain product would repack the matrix on each call, or read it on one thread. As the
        # left factor it is read in place, and its tiles of rows are shared among the threads.
        tiles = matrix.view(-1, _TILE_ROWS, matrix.shape[1])
        product = torch.bmm(tiles, x.T.expand(tiles.shape[0], -1, -1))
        y = product.flatten(0, 1).T.contiguous()
        return y if bias is None else y.add_(bias)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, eps)

    def gated_activation(self, x: Tensor, kind: Activation) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return self.activation(gate, kind).mul_(up)


def ops_for(device: TorchDevice) -> TorchOps:
    # oneDNN takes 16-bit floats only on processors that have instructions for them.
    faster = device.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if not faster:
        return TorchOps(device)
    for name, capacity in _KERNEL_CACHES.items():
        os.environ.setdefault(name, capacity)  # They are read at the first product.
    return CpuOps(device)
