"""The reference ops, with matrices packed for oneDNN.

A plain product packs its matrix anew on each call, which is most of a decoding step's time.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine.contract import Weight
from engine.sdk import TorchDevice, TorchOps

# The layout that oneDNN picks for this many rows serves fewer and more as well.
_USUAL_ROWS = 16


@dataclass
class _Matrix:
    """Packed, unless rows are looked up in it. The warm-up step settles which."""

    values: Tensor
    is_table: bool = False

    def __len__(self) -> int:
        return self.values.shape[0]

    def pack(self) -> Tensor:
        if not self.values.is_mkldnn:
            self.values = torch.ops.mkldnn._reorder_linear_weight(self.values, _USUAL_ROWS)
        return self.values


class PackedOps(TorchOps):
    def matrix(self, weight: Weight) -> _Matrix:
        matrix, config = _Matrix(self.constant(weight)), self.device.config
        # At once, so that the next matrix reuses the memory; but not what may be the embedding.
        if len(matrix) < config.model.vocab_size // config.world_size:
            matrix.pack()
        return matrix

    def embedding(self, ids: Tensor, matrix: _Matrix) -> Tensor:
        matrix.values, matrix.is_table = matrix.values.to_dense(), True
        return self.take_rows(matrix.values, ids)

    def linear(self, x: Tensor, matrix: _Matrix, bias: Tensor | None) -> Tensor:
        if matrix.is_table:
            # A tied head is not held twice. As the left factor it is read as it lies.
            product = (matrix.values @ x.T).T.contiguous()
            return product if bias is None else product + bias
        packed: Tensor = torch.ops.mkldnn._linear_pointwise(x, matrix.pack(), bias, "none", [], "")
        return packed


def ops_for(device: TorchDevice) -> TorchOps:
    # oneDNN takes 16-bit floats only on processors that have instructions for them.
    packs = device.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    return PackedOps(device) if packs else TorchOps(device)
