"""What a decoder asks of a layer, and what its layers share in a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Generic, TypeVar

from engine.contract import ConvSpec, Feature, LayerSpec, ModelInputs, RecurrenceSpec
from engine.models.layers.parts import Parts
from engine.models.sharding import Shard

Tensor = TypeVar("Tensor")
Cache = LayerSpec | ConvSpec | RecurrenceSpec


class ForwardContext(Generic[Tensor]):
    def __init__(
        self, parts: Parts[Tensor], inputs: ModelInputs[Tensor], cos_sin: Sequence[Sequence[Tensor]]
    ) -> None:
        self._parts, self.inputs = parts, inputs
        self.cos_sin = cos_sin
        """The cosines and sines of this step's positions, by `RopeTables.index`."""
        self.saved: dict[str, Tensor] = {}
        """What a layer leaves for later ones."""
        self.only_logit_rows = False

    def wanted_rows(self, x: Tensor) -> Tensor:
        """Once the last cache is written, only the rows that give logits matter."""
        return self._parts.take_logit_rows(x, self.inputs.logit_rows) if self.only_logit_rows else x


Run = Callable[[Tensor, ForwardContext[Tensor]], Tensor]


@dataclass(frozen=True, kw_only=True)
class Layer(ABC):
    """From `[T, width]` to the same. It is plain data, since it travels to the workers."""

    def requires(self, features: Set[Feature]) -> set[Feature]:
        """What it calls beyond `Ops` on a platform with these features."""
        return set()

    def caches(self, shard: Shard, features: Set[Feature]) -> list[Cache]:
        """What it keeps of past tokens. One that keeps any passes its result to `wanted_rows`."""
        return []

    @abstractmethod
    def build(self, parts: Parts[Tensor]) -> Run[Tensor]: ...
