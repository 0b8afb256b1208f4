"""`engine.contract.LoraOps`, which record a graph, and the adapters' slots. See csrc/lora.h."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engine.contract import LoraMatrices, WorkerConfig
from engine_native import _kernels
from engine_native._estimate import lora_item_bytes
from engine_native._graph import Value, record_like, require


class Target(NamedTuple):
    name: str
    inputs: int
    outputs: list[int]


@dataclass(frozen=True)
class Slots:
    """Stands for `ModelInputs.lora_slots`. The program knows the slot of any row."""

    axis: _kernels.Axis


class RecordingLora:
    def lora_target(self, name: str, inputs: int, outputs: Sequence[int]) -> Target:
        return Target(name, inputs, list(outputs))

    def add_lora(self, y: Value, x: Value, target: Target, slots: Slots) -> Value:
        require(
            (x.width, y.width) == (target.inputs, sum(target.outputs))
            and slots.axis is x.node.axis,
            f"an adapter of {target.name} on mismatched rows or widths",
        )
        return record_like(y, "add_lora", x, target)


class Adapters:
    """The slots of all targets. A slot takes up memory only for what is loaded into it."""

    def __init__(self, config: WorkerConfig, backend: _kernels.Backend) -> None:
        self._config, self._backend = config, backend
        self._targets: dict[str, _kernels.LoraTarget] = {}
        self.max_bytes = 0
        """With every slot full."""

    def target(self, name: str, inputs: int, outputs: list[int]) -> _kernels.LoraTarget:
        spec = self._config.model.lora
        assert spec is not None, "a model has targets only with a LoraSpec"
        if name not in self._targets:
            kind = _kernels.FloatType[self._config.dtype]
            self._targets[name] = _kernels.LoraTarget(inputs, outputs, kind, spec.max_loras + 1)
            weights = spec.max_loras * spec.max_rank * (len(outputs) * inputs + sum(outputs))
            self.max_bytes += weights * lora_item_bytes(self._config)
        return self._targets[name]

    def load(self, slot: int, adapter: Mapping[str, Sequence[LoraMatrices | None]]) -> None:
        for name, target in self._targets.items():
            parts = [
                (np.ascontiguousarray(part.a), np.ascontiguousarray(part.b)) if part else None
                for part in adapter.get(name, ())
            ]
            target.load(self._backend, slot, parts)
