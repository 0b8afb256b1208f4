"""RMS norms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from engine.contract import Weight
from engine.models.checkpoints.weights import derived, filled
from engine.models.layers.builder import Builder

Tensor = TypeVar("Tensor")


@dataclass(frozen=True)
class RmsNorm:
    name: str | None
    """None for a norm that has no weight."""
    eps: float
    zero_centered: bool = False
    """It multiplies by `1 + weight`, as in Gemma."""

    def weight(self, builder: Builder[Tensor], width: int) -> Weight:
        if self.name is None:
            return filled("ones", 1, width)
        weight = builder.take(f"{self.name}.weight", width)
        # Added in float32, whatever the stored precision, so that it is rounded once at most.
        return derived(weight, lambda stored: stored.float() + 1) if self.zero_centered else weight

    def build(self, builder: Builder[Tensor], width: int) -> Callable[[Tensor], Tensor]:
        return rms_norm(builder, self.weight(builder, width), self.eps)


def rms_norm(builder: Builder[Tensor], weight: Weight, eps: float) -> Callable[[Tensor], Tensor]:
    placed = builder.ops.constant(weight)
    return lambda x: builder.ops.rms_norm(x, placed, eps)
