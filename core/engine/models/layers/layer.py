"""The interface of a layer, and the context that layers share in one forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Generic, TypeVar

from engine.contract import ConvSpec, Feature, LayerSpec, ModelInputs, RecurrenceSpec
from engine.models.layers.builder import Builder
from engine.models.sharding import Shard

Tensor = TypeVar("Tensor")
Cache = LayerSpec | ConvSpec | RecurrenceSpec


class ForwardContext(Generic[Tensor]):
    def __init__(
        self,
        builder: Builder[Tensor],
        inputs: ModelInputs[Tensor],
        cos_sin: Sequence[Sequence[Tensor]],
    ) -> None:
        self._builder, self.inputs = builder, inputs
        self.cos_sin = cos_sin
        """The cosines and sines of this step's positions, by `RopeTables.index`."""
        self.saved: dict[str, Tensor] = {}
        """Tensors that a layer saves for later ones, such as shared keys and values."""
        self.only_logit_rows = False

    def needed_rows(self, x: Tensor) -> Tensor:
        """After the last layer with a cache, drops the rows that give no logits."""
        return (
            self._builder.take_logit_rows(x, self.inputs.logit_rows) if self.only_logit_rows else x
        )


LayerFn = Callable[[Tensor, ForwardContext[Tensor]], Tensor]


@dataclass(frozen=True, kw_only=True)
class Layer(ABC):
    """Maps `[T, hidden_size]` to the same. It is plain data, pickled for the workers."""

    def requires(self, features: Set[Feature]) -> set[Feature]:
        """The features that it uses, on a platform that has these."""
        return set()

    def caches(self, shard: Shard, features: Set[Feature]) -> list[Cache]:
        """Its KV cache or recurrent states. A layer with any must return only `needed_rows`."""
        return []

    @abstractmethod
    def build(self, builder: Builder[Tensor]) -> LayerFn[Tensor]: ...
