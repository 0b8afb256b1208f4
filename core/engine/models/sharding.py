"""Which part of a model each rank holds."""

from dataclasses import dataclass, replace

from engine._errors import ConfigError
from engine.contract import LayerSpec, ModelSpec


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    ranks: int = 1

    def span(self, size: int) -> range:
        """This rank's part of `size` channels."""
        return range(size * self.rank // self.ranks, size * (self.rank + 1) // self.ranks)

    def head_span(self, heads: int, head_size: int) -> range:
        """The channels of this rank's heads. Where heads are fewer than ranks, each is repeated."""
        first = heads * self.rank // self.ranks
        return range(first * head_size, (first + max(1, heads // self.ranks)) * head_size)

    def layer(self, whole: LayerSpec) -> LayerSpec:
        return replace(
            whole, heads=whole.heads // self.ranks, kv_heads=max(1, whole.kv_heads // self.ranks)
        )


def one_share(model: ModelSpec, ranks: int) -> ModelSpec:
    """The model as any one of the ranks sees it."""
    if not _divides(model, ranks):
        layer = model.layers[0]
        sizes = [str(size) for size in range(1, layer.heads + 1) if _divides(model, size)]
        raise ConfigError(
            f"--tensor-parallel-size {ranks} does not divide this model's {layer.heads} attention "
            f"heads and {layer.kv_heads} KV heads. Use one of: {', '.join(sizes)}."
        )
    return replace(model, layers=tuple(map(Shard(0, ranks).layer, model.layers)))


def _divides(model: ModelSpec, ranks: int) -> bool:
    return all(
        layer.heads % ranks == 0 and (layer.kv_heads % ranks == 0 or ranks % layer.kv_heads == 0)
        for layer in model.layers
    )
