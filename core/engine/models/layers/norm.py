"""RMS norms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from engine.contract import Weight
from engine.models.checkpoints.weights import derived, filled
from engine.models.layers.parts import Parts

Tensor = TypeVar("Tensor")


@dataclass(frozen=True)
class Norm:
    name: str | None
    """None for a norm that has no weight."""
    eps: float
    from_zero: bool = False
    """Its weight is stored less 1."""

    def weight(self, parts: Parts[Tensor], width: int) -> Weight:
        if self.name is None:
            return filled("ones", 1, width)
        weight = parts.take(f"{self.name}.weight", width)
        # Added in float32, whatever the stored precision, so that it is rounded once at most.
        return derived(weight, lambda stored: stored.float() + 1) if self.from_zero else weight

    def build(self, parts: Parts[Tensor], width: int) -> Callable[[Tensor], Tensor]:
        return rms_norm(parts, self.weight(parts, width), self.eps)


def rms_norm(parts: Parts[Tensor], weight: Weight, eps: float) -> Callable[[Tensor], Tensor]:
    placed = parts.ops.constant(weight)
    return lambda x: parts.ops.rms_norm(x, placed, eps)
