"""Where in a model the adapters go, and how each was cut on the way there."""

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
    """The module that a projection comes from, and what was taken of it."""

    module: str
    shape: tuple[int, int]
    """The module's outputs and inputs."""
    rows: tuple[Sequence[int], ...] = ()
    """Selections, each from the result of the one before. Zeros stand for those past the end."""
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
    """One `linear`. Neighbours from one module are one part, since they share its `lora_A`."""

    parts: tuple[tuple[Origin, ...], ...]

    @property
    def inputs(self) -> int:
        return self.parts[0][0].inputs

    @property
    def outputs(self) -> list[int]:
        return [sum(origin.outputs for origin in part) for part in self.parts]


def cut_matrices(part: Sequence[Origin], whole: LoraMatrices) -> LoraMatrices:
    """The module's adapter, cut and permuted as its matrix was."""
    return LoraMatrices(
        a=np.ascontiguousarray(_selected(whole.a.T, part[0].columns).T),
        b=np.concatenate([_selected(whole.b, origin.rows) for origin in part]),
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
    """Serves one build of a model, and then holds the running step's slots for its linears."""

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
        """For the rest of this step."""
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
