"""What `Feature.LORA` adds: low-rank adapters, several in one batch. Since 1.1."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from engine.contract._ops import Tensor


@dataclass(frozen=True, kw_only=True)
class LoraSpec:
    max_loras: int
    """Adapters go in the slots from 1 to this. Slot 0 stays empty."""
    max_rank: int


@dataclass(frozen=True, kw_only=True)
class LoraMatrices:
    """Adds `x @ a.T @ b.T`. Core has cut both for this rank, and folded the scale into `b`."""

    a: NDArray[np.float32]
    """[rank, in]"""
    b: NDArray[np.float32]
    """[out, rank]"""


class LoraOps(Protocol[Tensor]):
    def lora_target(self, name: str, inputs: int, outputs: Sequence[int]) -> Any:
        """At load: room in every slot for one `linear`, whose result has parts of these widths."""

    def add_lora(self, y: Tensor, x: Tensor, target: Any, slots: Tensor) -> Tensor:
        """`y`, with each row's adapter of `x` added to each part. Unlike other ops it may
        overwrite `y`. `slots` has an entry for each row. No other slot reaches a row's result."""


class SupportsLora(Protocol):
    """Of the `Worker`."""

    def load_lora(self, slot: int, adapter: Mapping[str, Sequence[LoraMatrices | None]]) -> None:
        """Replace all that the slot holds. For a target's name, `adapter` has an entry for each
        part; a missing name, or None, adds nothing.

        Core calls it between steps, after `allocate`, when no step in flight uses the slot. It may
        not compile.
        """
