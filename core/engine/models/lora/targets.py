"""The linear layers that LoRA adapters apply to, and how each was sliced and fused."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby
from typing import Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from engine.contract import (
    Forward,
    LoraMatrices,
    LoraOps,
    ModelInputs,
    ModelOutputs,
    ModelStep,
    Ops,
)

Tensor = TypeVar("Tensor")


@dataclass(frozen=True)
class Origin:
    """The checkpoint module that a projection comes from, and the rows and columns it kept."""

    module: str
    shape: tuple[int, int]
    """The module's outputs and inputs."""
    rows: tuple[Sequence[int], ...] = ()
    """Index selections, applied in order. Indices past the end are zero padding."""
    columns: tuple[Sequence[int], ...] = ()

    @property
    def outputs(self) -> int:
        return len(self.rows[-1]) if self.rows else self.shape[0]

    @property
    def inputs(self) -> int:
        return len(self.columns[-1]) if self.columns else self.shape[1]

    def with_rows(self, rows: Sequence[int]) -> "Origin":
        return replace(self, rows=(*self.rows, rows))

    def with_columns(self, columns: Sequence[int]) -> "Origin":
        return replace(self, columns=(*self.columns, columns))


@dataclass(frozen=True)
class Target:
    """One fused `linear`. Adjacent slices of one module are one part, and share its `lora_A`."""

    parts: tuple[tuple[Origin, ...], ...]

    @property
    def inputs(self) -> int:
        return self.parts[0][0].inputs

    @property
    def outputs(self) -> list[int]:
        return [sum(origin.outputs for origin in part) for part in self.parts]


def slice_matrices(part: Sequence[Origin], full: LoraMatrices) -> LoraMatrices:
    """The module's LoRA matrices, sliced and permuted as its base weight was."""
    return LoraMatrices(
        a=np.ascontiguousarray(_selected(full.a.T, part[0].columns).T),
        b=np.concatenate([_selected(full.b, origin.rows) for origin in part]),
    )


def _selected(rows: NDArray[np.float32], steps: Sequence[Sequence[int]]) -> NDArray[np.float32]:
    for indices in steps:
        if isinstance(indices, range) and indices.step == 1:
            rows = rows[indices.start : indices.stop]
            rows = np.pad(rows, ((0, len(indices) - len(rows)), (0, 0)))
        else:
            rows = rows[list(indices)]
    return rows


class LoraTargets(Generic[Tensor]):
    """Collects the targets while a model is built, and holds the adapter slots during a forward."""

    def __init__(self, ops: Ops[Tensor]) -> None:
        self._ops = ops
        self.targets: dict[str, Target] = {}
        self._slots: Tensor | None = None
        self._logit_slots: Tensor | None = None

    def adapted(
        self, linear: Callable[[Tensor], Tensor], origins: Sequence[Origin]
    ) -> Callable[[Tensor], Tensor]:
        parts = groupby(origins, lambda origin: origin.module)
        target = Target(tuple(tuple(part) for _, part in parts))
        stem = "+".join(part[0].module for part in target.parts)
        names = (f"{stem}#{number}" if number else stem for number in count())
        name = next(name for name in names if name not in self.targets)
        self.targets[name] = target
        ops = cast("LoraOps[Tensor]", self._ops)
        placed = ops.lora_target(name, target.inputs, target.outputs)
        return lambda x: ops.add_lora(linear(x), x, placed, cast("Tensor", self._slots))

    def only_logit_rows(self) -> None:
        """From now until the forward ends, linear layers get only the logit rows."""
        self._slots = self._logit_slots

    def around(self, forward: Forward[Tensor]) -> ModelStep[Tensor]:
        def run(inputs: ModelInputs[Tensor]) -> ModelOutputs[Tensor]:
            assert inputs.lora_slots is not None, "a worker with LORA must fill in lora_slots"
            self._slots = inputs.lora_slots
            self._logit_slots = self._ops.take_rows(inputs.lora_slots, inputs.logit_rows)
            if isinstance(forward, ModelStep):
                outputs: ModelOutputs[Tensor] = forward.run(inputs)
            else:
                logits = forward(
                    inputs.token_ids, inputs.positions, inputs.logit_rows, inputs.attend
                )
                outputs = ModelOutputs(logits=logits)
            self._slots = self._logit_slots = None
            return outputs

        return ModelStep(run)
