"""LoRA adapters in slots, for any torch device."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import functional

from engine.contract import EngineError, LoraMatrices
from engine.sdk._device import TorchDevice


class LoraTarget:
    """Every slot's adapter for one `linear`. Slot s has index s - 1, and unused ranks are zeros."""

    def __init__(self, device: TorchDevice, inputs: int, outputs: Sequence[int]) -> None:
        spec, torch_device = device.config.model.lora, device.torch_device
        assert spec is not None, "only a model with `ModelSpec.lora` has targets"
        shape = spec.max_loras, spec.max_rank
        self.a = torch.zeros(len(outputs), *shape, inputs, dtype=device.dtype, device=torch_device)
        """[parts, max_loras, max_rank, in]"""
        self.b = torch.zeros(*shape, sum(outputs), dtype=device.dtype, device=torch_device)
        """[max_loras, max_rank, out], with the parts side by side."""
        self.parts = [slice(*bounds) for bounds in pairwise(accumulate(outputs, initial=0))]
        """Each part's columns of the result."""
        slots = torch.arange(1, spec.max_loras + 1, dtype=torch.int32)
        self.slot_of_rank = slots.repeat_interleave(spec.max_rank).to(torch_device)
        """[max_loras * max_rank]: the slot that each row of a part of `a` belongs to."""

    def load(self, slot: int, parts: Sequence[LoraMatrices | None]) -> None:
        """In place, since graphs hold the addresses."""
        index = slot - 1
        self.a[:, index].zero_()
        self.b[index].zero_()
        for stack, columns, part in zip(self.a, self.parts, parts, strict=True):
            if part is None:
                continue
            a, b = (torch.tensor(matrix).to(self.a.dtype) for matrix in (part.a, part.b))
            if not b.isfinite().all():
                # Other slots' rows multiply `b` by 0, which would give them NaN too. NaN in `a`
                # is masked for them, and still fails this adapter's own rows.
                a, b = a.fill_(torch.nan), b.zero_()
            stack[index, : len(a)].copy_(a)
            self.b[index, : len(a), columns].copy_(b.T)


class TorchLora:
    """`LoraOps`, and the `load_lora` that `TorchWorker` passes on.

    Each row is multiplied by every slot, and all but its own are masked between the two products.
    So shapes are static and nothing syncs with the host. With 8 slots of rank 64 on all layers of
    Llama-3.1-8B, that adds a fifth to the products' arithmetic.
    """

    def __init__(self, device: TorchDevice) -> None:
        self.__device = device
        # The model owns them, so that their memory goes with it.
        self.__targets: WeakValueDictionary[str, LoraTarget] = WeakValueDictionary()

    def lora_target(self, name: str, inputs: int, outputs: Sequence[int]) -> LoraTarget:
        target = self.__targets[name] = LoraTarget(self.__device, inputs, outputs)
        return target

    def add_lora(self, y: Tensor, x: Tensor, target: LoraTarget, slots: Tensor) -> Tensor:
        shrunk = functional.linear(x, target.a.flatten(0, 2)).unflatten(1, (len(target.parts), -1))
        shrunk.masked_fill_(slots.view(-1, 1, 1) != target.slot_of_rank, 0)
        b = target.b.flatten(0, 1)
        for part, columns in enumerate(target.parts):
            y[:, columns].addmm_(shrunk[:, part], b[:, columns])
        return y

    def load_lora(self, slot: int, adapter: Mapping[str, Sequence[LoraMatrices | None]]) -> None:
        if unknown := sorted(adapter.keys() - self.__targets.keys()):
            raise EngineError(f"The adapter changes {unknown[0]}, which is no LoRA target here.")
        for name, target in self.__targets.items():
            target.load(slot, adapter.get(name) or [None] * len(target.parts))
