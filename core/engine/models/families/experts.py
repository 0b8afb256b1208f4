"""A mixture of gated MLPs. Each rank holds a part of every expert."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, cast

from engine.contract import Activation, ExpertOps, Weight
from engine.models.checkpoints.weights import concatenated, cut, reshaped, stacked
from engine.models.families.parts import Parts

Tensor = TypeVar("Tensor")


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    size: int
    top_k: int
    renormalize: bool
    layers: tuple[int, ...]
    """Those that have experts in place of an MLP."""
    block: str = "mlp"
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def build(
        self, parts: Parts[Tensor], layer: str, width: int, activation: Activation
    ) -> Callable[[Tensor], Tensor]:
        # transformers saves the experts one by one, or on request stacked as it holds them.
        if f"{layer}.mlp.experts.gate_up_proj" in parts.checkpoint:
            block, read = f"{layer}.mlp", self._from_stacks
        else:
            block, read = f"{layer}.{self.block}", self._one_by_one
        gate_up, down = map(parts.ops.constant, read(parts, f"{block}.experts", width))
        router = parts.linear(parts.projection(f"{block}.gate", self.count, width))
        ops = cast(ExpertOps[Tensor], parts.ops)
        return lambda x: parts.summed(
            ops.experts(x, router(x), gate_up, down, self.top_k, self.renormalize, activation)
        )

    def _one_by_one(self, parts: Parts[Tensor], prefix: str, width: int) -> tuple[Weight, Weight]:
        take, span = parts.checkpoint.take, parts.shard.span(self.size)
        gate_ups, downs = [], []
        for expert in range(self.count):
            *gate_up, down = (f"{prefix}.{expert}.{name}.weight" for name in self.names)
            gate_ups += [cut(take(name, self.size, width), span) for name in gate_up]
            downs.append(cut(take(down, width, self.size), span, axis=1))
        shape = self.count, 2 * len(span), width
        return reshaped(concatenated(gate_ups), *shape), stacked(downs)

    def _from_stacks(self, parts: Parts[Tensor], prefix: str, width: int) -> tuple[Weight, Weight]:
        take, span = parts.checkpoint.take, parts.shard.span(self.size)
        whole = take(f"{prefix}.gate_up_proj", self.count, 2 * self.size, width)
        halves = cut(reshaped(whole, self.count, 2, self.size, width), span, axis=2)
        gate_up = reshaped(halves, self.count, 2 * len(span), width)
        return gate_up, cut(take(f"{prefix}.down_proj", self.count, width, self.size), span, axis=2)
