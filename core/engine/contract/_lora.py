"""What `Feature.LORA` adds: low-rank adapters, several in one batch. Since 1.1."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from engine.contract._ops import Tensor


@dataclass(frozen=True, kw_only=True)
class LoraSpec:
    """The adapters that a worker must be able to hold at once."""

    max_loras: int
    """Adapters go in the slots from 1 to this. Slot 0 stays empty."""
    max_rank: int
    """No `LoraMatrices` has a higher rank."""


@dataclass(frozen=True, kw_only=True)
class LoraMatrices:
    """Adds `x @ a.T @ b.T`. Core has sharded both for this rank, and folded the scale into `b`."""

    a: NDArray[np.float32]
    """[rank, in]"""
    b: NDArray[np.float32]
    """[out, rank]"""


class LoraOps(Protocol[Tensor]):
    """What `Feature.LORA` adds to `Ops`."""

    def lora_target(self, name: str, inputs: int, outputs: Sequence[int]) -> Any:
        """At load: reserve each slot's matrices for one `linear`, and return a handle to them.

        `name` is unique in the model. `inputs` is the width of `x`. `outputs` has the width of each
        part of the result, such as q, k and v in a fused projection; each has matrices of its own.
        Every slot starts empty.
        """

    def add_lora(self, y: Tensor, x: Tensor, target: Any, slots: Tensor) -> Tensor:
        """`y + x @ a.T @ b.T` in each part's columns, with the matrices of each row's slot.

        `slots` is int32, with an entry for each row of `x`. An empty slot or part adds nothing.
        Another slot's matrices must not reach a row's result, even if they hold NaN. Unlike other
        ops it may overwrite `y`.
        """


class SupportsLora(Protocol):
    """What `Feature.LORA` adds to a `Worker`."""

    def load_lora(self, slot: int, adapter: Mapping[str, Sequence[LoraMatrices | None]]) -> None:
        """Replace all that the slot holds. For a target's name, `adapter` has an entry for each
        part; a missing name, or None, adds nothing.

        Core calls it between steps, after `allocate`, when no step in flight uses the slot. It
        must not compile.
        """
