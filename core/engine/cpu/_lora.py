"""LoRA adapters on a CPU, where a step may depend on the batch's values.

The sdk multiplies each row by every slot, to keep shapes static. Here a row is multiplied only by
its own adapter, at that adapter's rank.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import functional

from engine.contract import LoraMatrices, LoraSpec
from engine.sdk import TorchDevice, TorchOps


class _Target:
    """The adapters of one `linear`. Their memory is taken at load, before the cache is sized."""

    def __init__(self, spec: LoraSpec, inputs: int, outputs: Sequence[int]) -> None:
        self._a = torch.zeros(
            spec.max_loras, len(outputs), spec.max_rank, inputs, dtype=torch.float32
        )
        self._b = torch.zeros(spec.max_loras, spec.max_rank, sum(outputs), dtype=torch.float32)
        self._columns = [slice(*bounds) for bounds in pairwise(accumulate(outputs, initial=0))]
        self.loaded: dict[int, list[tuple[Tensor, Tensor, slice]]] = {}
        """By slot, for each adapted part: `a[rank, in]`, `b[rank, out]` and its columns."""

    def load(self, slot: int, parts: Sequence[LoraMatrices | None]) -> None:
        self.loaded[slot] = []
        for index, (part, columns) in enumerate(zip(parts, self._columns, strict=True)):
            if part is not None:
                rank = len(part.a)
                a, b = self._a[slot - 1, index, :rank], self._b[slot - 1, :rank, columns]
                a.numpy()[:], b.numpy()[:] = part.a, part.b.T
                self.loaded[slot].append((a, b, columns))


class CpuLoraOps(TorchOps):
    """For float32."""

    def __init__(self, device: TorchDevice) -> None:
        super().__init__(device)
        # The model owns them, so that their memory goes with it.
        self._targets: WeakValueDictionary[str, _Target] = WeakValueDictionary()
        self._slots: Tensor | None = None
        self._rows_by_slot: dict[int, Tensor] = {}

    def lora_target(self, name: str, inputs: int, outputs: Sequence[int]) -> Any:
        spec = self.device.config.model.lora
        assert spec is not None, "only a model with `ModelSpec.lora` has targets"
        target = self._targets[name] = _Target(spec, inputs, outputs)
        return target

    def load_lora(self, slot: int, adapter: Mapping[str, Sequence[LoraMatrices | None]]) -> None:
        for target in self._targets.values():
            target.loaded.pop(slot, None)
        for name, parts in adapter.items():
            self._targets[name].load(slot, parts)

    def add_lora(self, y: Tensor, x: Tensor, target: Any, slots: Tensor) -> Tensor:
        if slots is not self._slots:  # All layers of a step get the same tensor.
            used = filter(None, slots.unique().tolist())
            self._rows_by_slot = {slot: (slots == slot).nonzero().flatten() for slot in used}
            self._slots = slots
        for slot, rows in self._rows_by_slot.items():
            if not (parts := target.loaded.get(slot)):
                continue
            whole = len(rows) == len(x)
            x_rows, y_rows = (x, y) if whole else (x.index_select(0, rows), y.index_select(0, rows))
            for a, b, columns in parts:
                y_rows[:, columns].addmm_(functional.linear(x_rows, a), b)
            if not whole:
                y.index_copy_(0, rows, y_rows)
        return y
