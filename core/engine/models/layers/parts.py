"""The pieces that all layers are built from, each cut for one rank."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, Generic, NamedTuple, TypeVar, cast

from engine.contract import Feature, LayerSpec, Ops, ParallelOps, PrimitiveOps, Weight
from engine.models.checkpoints.checkpoint import Checkpoint
from engine.models.checkpoints.weights import concatenated, cut, filled, padded, rows_at, transposed
from engine.models.layers.rope import RopeTables
from engine.models.lora.targets import LoraTargets, Origin
from engine.models.sharding import Shard

Tensor = TypeVar("Tensor")


class Projection(NamedTuple):
    """An unread `[out, in]` matrix and its bias."""

    weight: Weight
    bias: Weight | None
    origin: Origin | None = None
    """Records each cut, so that a LoRA adapter gets the same. Without it, none is accepted."""

    def outputs(self, span: range) -> "Projection":
        origin = self.origin and self.origin.with_rows(span)
        return Projection(_rows(self.weight, span), self.bias and _rows(self.bias, span), origin)

    def outputs_at(self, rows: Sequence[int]) -> "Projection":
        weight, bias = rows_at(self.weight, rows), self.bias and rows_at(self.bias, rows)
        return Projection(weight, bias, self.origin and self.origin.with_rows(rows))

    def as_router(self) -> "Projection":
        return self._replace(weight=replace(self.weight, role="router"))

    def within_heads(self, stored_size: int, channels: Sequence[int]) -> "Projection":
        """These channels of each head, in this order."""
        if list(channels) == list(range(stored_size)):
            return self
        heads = range(0, self.weight.shape[0], stored_size)
        return self.outputs_at([head + channel for head in heads for channel in channels])

    def split(self, sizes: Sequence[int]) -> list["Projection"]:
        starts = [sum(sizes[:index]) for index in range(len(sizes))]
        return [self.outputs(range(at, at + n)) for at, n in zip(starts, sizes, strict=True)]


def _rows(weight: Weight, span: range) -> Weight:
    """Zeros stand for those past its end."""
    return padded(cut(weight, range(weight.shape[0])[span.start : span.stop]), len(span))


def _columns(weight: Weight, span: range) -> Weight:
    if span.stop <= weight.shape[1]:
        return cut(weight, span, axis=1)
    return transposed(_rows(transposed(weight), span))


def fused(*projections: Projection) -> Projection:
    biases = [projection.bias for projection in projections if projection.bias]
    weight = concatenated([projection.weight for projection in projections])
    return Projection(weight, concatenated(biases) if biases else None)


@dataclass(frozen=True, kw_only=True)
class Parts(Generic[Tensor]):
    """Serves one build of a model. Its methods place weights, and return functions over them."""

    ops: Ops[Tensor]
    checkpoint: Checkpoint
    shard: Shard
    width: int
    """The hidden size."""
    max_model_len: int
    features: frozenset[Feature]
    """What the model requires in the form that this worker was given."""
    aliases: tuple[tuple[str, str], ...] = ()
    attention_indices: Iterator[int] = field(default_factory=count)
    """Layers are built in order, and each takes its places in `ModelSpec.layers` and `states`."""
    state_indices: Iterator[int] = field(default_factory=count)

    @cached_property
    def primitives(self) -> PrimitiveOps[Tensor]:
        if Feature.PRIMITIVES in self.features:
            return cast("PrimitiveOps[Tensor]", self.ops)
        assert Feature.TORCH_MODULES in self.features, "a layer must list PRIMITIVES in `requires`"
        from engine.models.ladder.reference import TorchReference  # It imports torch.

        return cast("PrimitiveOps[Tensor]", TorchReference(cast("Ops[Any]", self.ops)))

    @cached_property
    def ropes(self) -> RopeTables[Tensor]:
        return RopeTables(self.ops, self.max_model_len, Feature.ROPE_POSITIONS in self.features)

    @cached_property
    def lora(self) -> LoraTargets[Tensor] | None:
        return LoraTargets(self.ops) if Feature.LORA in self.features else None

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self.checkpoint

    def take(self, name: str, *shape: int) -> Weight:
        return self.checkpoint.take(self._stored_name(name), *shape)

    def projection(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Projection:
        weight = self.take(f"{name}.weight", outputs, inputs)
        offset = self.take(f"{name}.bias", outputs) if bias else None
        return Projection(weight, offset, Origin(name, (outputs, inputs)))

    def conv1d(self, name: str, outputs: int, inputs: int) -> Projection:
        """GPT-2's projection, which is stored as `[in, out]`."""
        weight = transposed(self.take(f"{name}.weight", inputs, outputs))
        bias = self.take(f"{name}.bias", outputs)
        return Projection(weight, bias, Origin(name, (outputs, inputs)))

    def linear(self, *projections: Projection) -> Callable[[Tensor], Tensor]:
        """One product for them all, with their outputs side by side."""
        ops, whole = self.ops, fused(*projections)
        matrix = ops.matrix(whole.weight)
        bias = ops.constant(whole.bias) if whole.bias else None
        origins = [projection.origin for projection in projections if projection.origin]
        assert len(origins) in (0, len(projections)), "an adapter needs the place of every part"
        return self._adapted(lambda x: ops.linear(x, matrix, bias), origins)

    def take_logit_rows(self, x: Tensor, logit_rows: Tensor) -> Tensor:
        """Every `linear` that follows in this step must be given only these rows."""
        if self.lora is not None:
            self.lora.only_logit_rows()
        return self.ops.take_rows(x, logit_rows)

    def addend(self, whole: Projection, inputs: range) -> Projection:
        """For this rank's inputs. The results of the ranks sum to the whole's."""
        bias = whole.bias
        if bias and self.shard.rank > 0:
            bias = filled(bias.name, 0, *bias.shape)
        origin = whole.origin and whole.origin.with_columns(inputs)
        return Projection(_columns(whole.weight, inputs), bias, origin)

    def summed_linear(self, whole: Projection, inputs: range) -> Callable[[Tensor], Tensor]:
        """Takes this rank's inputs, and gives the sum over the ranks."""
        linear = self.linear(self.addend(whole, inputs))
        return lambda x: self.summed(linear(x))

    def summed(self, x: Tensor) -> Tensor:
        return self._parallel.all_reduce(x) if self.shard.ranks > 1 else x

    def gathered(self, x: Tensor, width: int) -> Tensor:
        return self._parallel.all_gather(x, width) if self.shard.ranks > 1 else x

    def heads(
        self, layer: LayerSpec, projections: Sequence[Projection]
    ) -> Callable[[Tensor], Sequence[Tensor]]:
        """This rank's heads of each projection, which is given whole."""
        size = layer.head_size
        spans = [self.shard.head_span(item.weight.shape[0] // size, size) for item in projections]
        linear = self.linear(*map(Projection.outputs, projections, spans))
        own = [len(span) // size for span in spans]
        return lambda x: self.ops.split_heads(linear(x), own, size)

    def embedding(self, table: Weight) -> tuple[Callable[[Tensor], Tensor], Any]:
        """From ids to vectors, and this rank's rows as a matrix."""
        ops, (rows, first) = self.ops, self._vocabulary_rows(table)
        matrix = ops.matrix(replace(rows, role="embedding"))
        if self.shard.ranks == 1:
            return lambda ids: ops.embedding(ids, matrix), matrix
        return lambda ids: self.summed(self._parallel.embedding_shard(ids, matrix, first)), matrix

    def vocabulary(
        self, name: str, size: int, width: int, tied: bool
    ) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
        """From ids to vectors, and from vectors to logits.

        Call it first: these are the largest tensors, and memory is still free for their copies.
        """
        ops, checkpoint, head_name = self.ops, self.checkpoint, "lm_head.weight"
        # As in transformers, a head that was trained apart wins over the configuration.
        tied = tied and not checkpoint.differ(self._stored_name(name), head_name)
        # Either of two tied tensors may be the one that was saved.
        only_head = tied and not self.has(name) and self.has(head_name)
        embed, head = self.embedding(self.take(head_name if only_head else name, size, width))
        if not tied:
            rows, _ = self._vocabulary_rows(self.take(head_name, size, width))
            head = ops.matrix(replace(rows, role="head"))
        checkpoint.discard(head_name)
        origin = Origin("lm_head", (size, width)).with_rows(self.shard.span(size))
        unembed = self._adapted(lambda x: ops.linear(x, head, None), [origin])
        return embed, lambda x: self.gathered(unembed(x), size)

    def _adapted(
        self, linear: Callable[[Tensor], Tensor], origins: Sequence[Origin]
    ) -> Callable[[Tensor], Tensor]:
        return self.lora.adapted(linear, origins) if self.lora and origins else linear

    def _vocabulary_rows(self, whole: Weight) -> tuple[Weight, int]:
        """This rank's rows, as many as any other's, and the id of the first."""
        span = self.shard.span(whole.shape[0])
        return _rows(whole, span), span.start

    def _stored_name(self, name: str) -> str:
        others = (name.replace(*alias) for alias in self.aliases)
        return next((item for item in (name, *others) if item in self.checkpoint), name)

    @property
    def _parallel(self) -> ParallelOps[Tensor]:
        return cast("ParallelOps[Tensor]", self.ops)
