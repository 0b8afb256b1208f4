"""The reference ops, with faster ways for float32 on a CPU."""

import os
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.contract import Activation
from engine.sdk import TorchDevice, TorchOps

# Up to this many tokens, reading a matrix takes longer than multiplying by it.
_FEW_TOKENS = 48
_SLAB_ROWS = 32
# oneDNN, and torch around it, keep a kernel for each number of tokens and shape of matrix. Their
# usual 1,024 take over 600 MB, and a step needs only a few.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}


class CpuOps(TorchOps):
    def __init__(self, device: TorchDevice) -> None:
        super().__init__(device)
        self._slots: Tensor | None = None
        self._rows_by_slot: dict[int, Tensor] = {}

    def linear(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        if x.shape[0] > _FEW_TOKENS or matrix.shape[0] % _SLAB_ROWS:
            many: Tensor = torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")
            return many
        # A plain product would repack the matrix on each call, or read it on one thread. As the
        # left factor it is read as it lies, and a batch of slabs is shared among the threads.
        slabs = matrix.view(-1, _SLAB_ROWS, matrix.shape[1])
        product = torch.bmm(slabs, x.T.expand(slabs.shape[0], -1, -1))
        few = product.flatten(0, 1).T.contiguous()
        return few if bias is None else few.add_(bias)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, eps)

    def gated_activation(self, x: Tensor, kind: Activation) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return self.activation(gate, kind).mul_(up)

    def add_lora(self, y: Tensor, x: Tensor, target: Any, slots: Tensor) -> Tensor:
        """Each row meets only its own slot, at that adapter's rank."""
        if slots is not self._slots:  # A step's layers all get the same.
            used = filter(None, slots.unique().tolist())
            self._rows_by_slot = {slot: (slots == slot).nonzero().flatten() for slot in used}
            self._slots = slots
        for slot, rows in self._rows_by_slot.items():
            index, whole = slot - 1, len(rows) == len(x)
            if not any(target.ranks[index]):
                continue
            own_x, own_y = (x, y) if whole else (x.index_select(0, rows), y.index_select(0, rows))
            for a, columns, rank in zip(target.a, target.parts, target.ranks[index], strict=True):
                if rank:
                    low = functional.linear(own_x, a[index, :rank])
                    own_y[:, columns].addmm_(low, target.b[index, :rank, columns])
            if not whole:
                y.index_copy_(0, rows, own_y)
        return y


def ops_for(device: TorchDevice) -> TorchOps:
    # oneDNN takes 16-bit floats only on processors that have instructions for them.
    faster = device.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if not faster:
        return TorchOps(device)
    for name, capacity in _KERNEL_CACHES.items():
        os.environ.setdefault(name, capacity)  # They are read at the first product.
    return CpuOps(device)
