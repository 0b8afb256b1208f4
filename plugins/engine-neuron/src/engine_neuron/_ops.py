"""The reference ops, left to the compiler to fuse, with rewrites of those that it would refuse."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from engine import sdk
from engine.contract import Activation, ConvSpec, RecurrenceSpec, Weight

if TYPE_CHECKING:
    from engine_neuron._device import NeuronDevice


class NeuronOps(sdk.TorchOps):
    device: "NeuronDevice"
    _rank: Tensor

    def constant(self, weight: Weight) -> Tensor:
        return self._counted(super().constant(weight))

    def float32_constant(self, weight: Weight) -> Tensor:
        return self._counted(super().float32_constant(weight))

    def matrix(self, weight: Weight) -> Any:
        if weight.role == "embedding":  # Here, since the constructor must not touch the device.
            self._rank = self.device.upload(np.array([self.device.config.rank], np.int32))
        return super().matrix(weight)

    def embedding_shard(self, ids: Tensor, matrix: Any, first_id: int) -> Tensor:
        """The rank is an input of the graph, so that all ranks share one compilation."""
        rest = first_id - self.device.config.rank * len(matrix)  # 0, as core cuts tables evenly.
        return super().embedding_shard(ids - self._rank * len(matrix), matrix, rest)

    def expert_matrices(self, weight: Weight) -> Any:
        return self.constant(weight)

    def head_matrices(self, weight: Weight) -> Any:
        return self.constant(weight)

    def split_heads(self, x: Tensor, counts: Sequence[int], head_size: int) -> Sequence[Tensor]:
        # Without functionalization, torch-xla's `split` by sizes silently gives the wrong values.
        cuts = [sum(counts[:part]) for part in range(1, len(counts))]
        return x.view(x.shape[0], -1, head_size).tensor_split(cuts, dim=1)

    def activation(self, x: Tensor, kind: Activation) -> Tensor:
        if kind not in ("gelu", "gelu_tanh"):
            return super().activation(x, kind)
        # The SDK replaces torch's `gelu` with a function that torch.compile cannot trace.
        approximate = "tanh" if kind == "gelu_tanh" else "none"
        activated: Tensor = torch.ops.aten.gelu.default(x, approximate=approximate)
        return activated

    def top_k_mask(self, x: Tensor, k: int) -> Tensor:
        """By each value's rank among the others, since `topk` gives 64-bit indices."""
        order = torch.arange(x.shape[-1], dtype=torch.int32, device=x.device)
        own, other = x.unsqueeze(-1), x.unsqueeze(-2)
        ahead = (other > own) | ((other == own) & (order.unsqueeze(0) < order.unsqueeze(1)))
        ranks = ahead.float().sum(-1)
        # Compared with a tensor: XLA would make a Python number a float64.
        return (ranks < ranks.new_full((1,), k)).to(x.dtype)

    def _counted(self, placed: Tensor) -> Tensor:
        self.device.weight_bytes += placed.numel() * placed.element_size()
        return placed


class NeuronRecurrence(sdk.TorchRecurrence):
    def allocate(self, spec: ConvSpec | RecurrenceSpec, num_slots: int) -> Tensor:
        # Made on the host: filling them on the device would be one more graph to compile.
        shape, dtype = self.slot_layout(spec)
        return torch.zeros(num_slots, *shape, dtype=dtype).to(self.device.torch_device)
