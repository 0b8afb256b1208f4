"""The pieces that all families are built from, each cut for one rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar, cast

from engine.contract import LayerSpec, Ops, ParallelOps, Weight
from engine.models.checkpoints.checkpoint import Checkpoint
from engine.models.checkpoints.weights import concatenated, cut, filled, padded
from engine.models.sharding import Shard

Tensor = TypeVar("Tensor")


class Projection(NamedTuple):
    """An unread `[out, in]` matrix and its bias."""

    weight: Weight
    bias: Weight | None

    def outputs(self, span: range) -> "Projection":
        return Projection(cut(self.weight, span), self.bias and cut(self.bias, span))

    def split(self, sizes: Sequence[int]) -> list["Projection"]:
        starts = [sum(sizes[:index]) for index in range(len(sizes))]
        return [self.outputs(range(at, at + n)) for at, n in zip(starts, sizes, strict=True)]


@dataclass(frozen=True)
class Parts(Generic[Tensor]):
    """Its methods place weights on the device, and return functions over them."""

    ops: Ops[Tensor]
    checkpoint: Checkpoint
    shard: Shard

    def projection(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Projection:
        weight = self.checkpoint.take(f"{name}.weight", outputs, inputs)
        return Projection(weight, self.checkpoint.take(f"{name}.bias", outputs) if bias else None)

    def linear(self, *fused: Projection) -> Callable[[Tensor], Tensor]:
        ops = self.ops
        matrix = ops.matrix(concatenated([part.weight for part in fused]))
        biases = [part.bias for part in fused if part.bias]
        bias = ops.constant(concatenated(biases)) if biases else None
        return lambda x: ops.linear(x, matrix, bias)

    def summed_linear(self, whole: Projection, inputs: range) -> Callable[[Tensor], Tensor]:
        """Takes this rank's inputs, and gives the sum over the ranks."""
        bias = whole.bias
        if bias and self.shard.rank > 0:
            bias = filled(bias.name, 0, *bias.shape)
        linear = self.linear(Projection(cut(whole.weight, inputs, axis=1), bias))
        return lambda x: self.summed(linear(x))

    def summed(self, x: Tensor) -> Tensor:
        return self._parallel.all_reduce(x) if self.shard.ranks > 1 else x

    def heads(
        self, layer: LayerSpec, qkv: Sequence[Projection]
    ) -> Callable[[Tensor], Sequence[Tensor]]:
        """This rank's queries, keys and values, of a layer that is given whole."""
        counts = layer.heads, layer.kv_heads, layer.kv_heads
        spans = [self.shard.head_span(count, layer.head_size) for count in counts]
        linear = self.linear(*map(Projection.outputs, qkv, spans))
        own = [len(span) // layer.head_size for span in spans]
        return lambda x: self.ops.split_heads(linear(x), own, layer.head_size)

    def vocabulary(
        self, name: str, size: int, width: int, tied: bool
    ) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
        """From ids to vectors, and from vectors to logits.

        Call it first: these are the largest tensors, and memory is still free for their copies.
        """
        ops, checkpoint, head_name = self.ops, self.checkpoint, "lm_head.weight"
        rows = -(-size // self.shard.ranks)
        first = min(rows * self.shard.rank, size)

        def place(name: str) -> Any:
            own = range(first, min(first + rows, size))
            return ops.matrix(padded(cut(checkpoint.take(name, size, width), own), rows))

        # As in transformers, a head that was trained apart wins over the configuration.
        tied = tied and not checkpoint.differ(name, head_name)
        # Either of two tied tensors may be the one that was saved.
        only_head = tied and name not in checkpoint and head_name in checkpoint
        table = place(head_name if only_head else name)
        head = table if tied else place(head_name)
        checkpoint.discard(head_name)
        if self.shard.ranks == 1:
            return lambda ids: ops.embedding(ids, table), lambda x: ops.linear(x, head, None)
        return (
            lambda ids: self.summed(self._parallel.embedding_shard(ids, table, first)),
            lambda x: self._parallel.all_gather(ops.linear(x, head, None), size),
        )

    @property
    def _parallel(self) -> ParallelOps[Tensor]:
        return cast("ParallelOps[Tensor]", self.ops)
