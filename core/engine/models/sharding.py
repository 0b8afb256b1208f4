"""Tensor parallelism: which slice of a model each rank holds.

Ranks differ only in their weights' values, never in a shape or an offset, so that one compiled
graph serves them all.
"""

from dataclasses import dataclass, replace

from engine._errors import ConfigError
from engine.contract import ConvSpec, LayerSpec, ModelSpec, RecurrenceSpec


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    ranks: int = 1

    def span(self, size: int) -> range:
        """This rank's slice of `size` channels. All are equally long, so the last may be padded."""
        length = -(-size // self.ranks)
        return range(length * self.rank, length * (self.rank + 1))

    def head_span(self, heads: int, head_size: int) -> range:
        """The channels of this rank's heads. With fewer heads than ranks, heads are replicated."""
        first = heads * self.rank // self.ranks
        return range(first * head_size, (first + max(1, heads // self.ranks)) * head_size)

    def layer(self, full: LayerSpec) -> LayerSpec:
        return replace(
            full, heads=full.heads // self.ranks, kv_heads=max(1, full.kv_heads // self.ranks)
        )

    def recurrence(self, full: RecurrenceSpec) -> RecurrenceSpec:
        key_heads = max(1, full.key_heads // self.ranks)
        return replace(full, heads=full.heads // self.ranks, key_heads=key_heads)


def check_divides(model: ModelSpec, ranks: int) -> None:
    if not _divides(model, ranks):
        layer = model.layers[0]
        sizes = [str(size) for size in range(1, layer.heads + 1) if _divides(model, size)]
        recurrent = ", or its recurrent layers" if model.states else ""
        raise ConfigError(
            f"--tensor-parallel-size {ranks} does not divide this model's {layer.heads} attention "
            f"heads and {layer.kv_heads} KV heads{recurrent}. Use one of: {', '.join(sizes)}."
        )


def _divides(model: ModelSpec, ranks: int) -> bool:
    counts = [(layer.heads, layer.kv_heads) for layer in model.layers]
    for state in model.states:
        if isinstance(state, ConvSpec):
            counts.append((state.channels, 1))
        else:
            counts.append((state.heads, state.key_heads))
    return all(
        heads % ranks == 0 and (key_heads % ranks == 0 or ranks % key_heads == 0)
        for heads, key_heads in counts
    )
