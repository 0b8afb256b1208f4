"""Loads weights for one tensor-parallel rank, and builds linear layers and embeddings of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, Generic, NamedTuple, TypeVar, cast

from engine.contract import Feature, LayerSpec, Ops, ParallelOps, PrimitiveOps, Weight
from engine.models.checkpoints.checkpoint import Checkpoint
from engine.models.checkpoints.weights import (
    concatenated,
    filled,
    padded,
    selected,
    sliced,
    transposed,
)
from engine.models.layers.rope import RopeTables
from engine.models.lora.targets import LoraTargets, Origin
from engine.models.sharding import Shard

Tensor = TypeVar("Tensor")


class Projection(NamedTuple):
    """A lazily read `[out, in]` matrix and its bias."""

    weight: Weight
    bias: Weight | None
    origin: Origin | None = None
    """Records each slice, so that LoRA weights get the same. Without it, LoRA is refused here."""

    def slice_outputs(self, span: range) -> "Projection":
        origin = self.origin and self.origin.with_rows(span)
        return Projection(_rows(self.weight, span), self.bias and _rows(self.bias, span), origin)

    def select_outputs(self, rows: Sequence[int]) -> "Projection":
        weight, bias = selected(self.weight, rows), self.bias and selected(self.bias, rows)
        return Projection(weight, bias, self.origin and self.origin.with_rows(rows))

    def as_router(self) -> "Projection":
        return self._replace(weight=replace(self.weight, role="router"))

    def select_head_channels(self, stored_size: int, channels: Sequence[int]) -> "Projection":
        """Selects these output channels of each head, in this order."""
        if list(channels) == list(range(stored_size)):
            return self
        heads = range(0, self.weight.shape[0], stored_size)
        return self.select_outputs([head + channel for head in heads for channel in channels])

    def split(self, sizes: Sequence[int]) -> list["Projection"]:
        starts = [sum(sizes[:index]) for index in range(len(sizes))]
        return [self.slice_outputs(range(at, at + n)) for at, n in zip(starts, sizes, strict=True)]


def _rows(weight: Weight, span: range) -> Weight:
    """Rows past the end are zero padding."""
    return padded(sliced(weight, range(weight.shape[0])[span.start : span.stop]), len(span))


def _columns(weight: Weight, span: range) -> Weight:
    if span.stop <= weight.shape[1]:
        return sliced(weight, span, axis=1)
    return transposed(_rows(transposed(weight), span))


def fused(*projections: Projection) -> Projection:
    biases = [projection.bias for projection in projections if projection.bias]
    weight = concatenated([projection.weight for projection in projections])
    return Projection(weight, concatenated(biases) if biases else None)


@dataclass(frozen=True, kw_only=True)
class Builder(Generic[Tensor]):
    """The state of one model build. Its methods load weights and return functions that use them."""

    ops: Ops[Tensor]
    checkpoint: Checkpoint
    shard: Shard
    hidden_size: int
    max_model_len: int
    features: frozenset[Feature]
    """The features that the model uses on this platform."""
    aliases: tuple[tuple[str, str], ...] = ()
    attention_indices: Iterator[int] = field(default_factory=count)
    """Layers are built in order, and take their indices in `ModelSpec.layers` and `states` here."""
    state_indices: Iterator[int] = field(default_factory=count)

    @cached_property
    def primitives(self) -> PrimitiveOps[Tensor]:
        if Feature.PRIMITIVES in self.features:
            return cast("PrimitiveOps[Tensor]", self.ops)
        assert Feature.TORCH_MODULES in self.features, "a layer must list PRIMITIVES in `requires`"
        from engine.models.ladder.torch_fallback import TorchFallback  # It imports torch.

        return cast("PrimitiveOps[Tensor]", TorchFallback(cast("Ops[Any]", self.ops)))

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
        """One fused matmul for all the projections, with their outputs concatenated."""
        ops, full = self.ops, fused(*projections)
        matrix = ops.matrix(full.weight)
        bias = ops.constant(full.bias) if full.bias else None
        origins = [projection.origin for projection in projections if projection.origin]
        assert len(origins) in (0, len(projections)), "an adapter needs the place of every part"
        return self._adapted(lambda x: ops.linear(x, matrix, bias), origins)

    def take_logit_rows(self, x: Tensor, logit_rows: Tensor) -> Tensor:
        """Every `linear` that follows in this step must be given only these rows."""
        if self.lora is not None:
            self.lora.only_logit_rows()
        return self.ops.take_rows(x, logit_rows)

    def row_shard(self, full: Projection, inputs: range) -> Projection:
        """The row-parallel shard for these inputs. Only rank 0 keeps the bias."""
        bias = full.bias
        if bias and self.shard.rank > 0:
            bias = filled(bias.name, 0, *bias.shape)
        origin = full.origin and full.origin.with_columns(inputs)
        return Projection(_columns(full.weight, inputs), bias, origin)

    def row_parallel_linear(self, full: Projection, inputs: range) -> Callable[[Tensor], Tensor]:
        """Takes this rank's slice of the inputs, and all-reduces the result."""
        linear = self.linear(self.row_shard(full, inputs))
        return lambda x: self.all_reduce(linear(x))

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._parallel.all_reduce(x) if self.shard.ranks > 1 else x

    def all_gather(self, x: Tensor, width: int) -> Tensor:
        return self._parallel.all_gather(x, width) if self.shard.ranks > 1 else x

    def qkv_linear(
        self, layer: LayerSpec, projections: Sequence[Projection]
    ) -> Callable[[Tensor], Sequence[Tensor]]:
        """A column-parallel fused projection, split into this rank's heads of each part."""
        size = layer.head_size
        spans = [self.shard.head_span(item.weight.shape[0] // size, size) for item in projections]
        linear = self.linear(*map(Projection.slice_outputs, projections, spans))
        own = [len(span) // size for span in spans]
        return lambda x: self.ops.split_heads(linear(x), own, size)

    def embedding(self, table: Weight) -> tuple[Callable[[Tensor], Tensor], Any]:
        """A vocabulary-parallel embedding, and this rank's rows of it as a matrix."""
        ops, (rows, first) = self.ops, self._vocabulary_rows(table)
        matrix = ops.matrix(replace(rows, role="embedding"))
        if self.shard.ranks == 1:
            return lambda ids: ops.embedding(ids, matrix), matrix
        return lambda ids: self.all_reduce(
            self._parallel.embedding_shard(ids, matrix, first)
        ), matrix

    def embedding_and_head(
        self, name: str, size: int, width: int, tied: bool
    ) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
        """The token embedding and the LM head.

        Call it first: these are the largest tensors, and memory is still free for their copies.
        """
        ops, checkpoint, head_name = self.ops, self.checkpoint, "lm_head.weight"
        # As in transformers, a stored head that differs from the embedding overrides the tie.
        tied = tied and not checkpoint.differ(self._stored_name(name), head_name)
        # Either of two tied tensors may be the one that was saved.
        only_head = tied and not self.has(name) and self.has(head_name)
        embed, head = self.embedding(self.take(head_name if only_head else name, size, width))
        if not tied:
            rows, _ = self._vocabulary_rows(self.take(head_name, size, width))
            head = ops.matrix(replace(rows, role="head"))
        checkpoint.discard(head_name)
        origin = Origin("lm_head", (size, width)).with_rows(self.shard.span(size))
        lm_head = self._adapted(lambda x: ops.linear(x, head, None), [origin])
        return embed, lambda x: self.all_gather(lm_head(x), size)

    def _adapted(
        self, linear: Callable[[Tensor], Tensor], origins: Sequence[Origin]
    ) -> Callable[[Tensor], Tensor]:
        return self.lora.adapted(linear, origins) if self.lora and origins else linear

    def _vocabulary_rows(self, full: Weight) -> tuple[Weight, int]:
        """This rank's rows, padded to an equal share, and the token id of the first."""
        span = self.shard.span(full.shape[0])
        return _rows(full, span), span.start

    def _stored_name(self, name: str) -> str:
        others = (name.replace(*alias) for alias in self.aliases)
        return next((item for item in (name, *others) if item in self.checkpoint), name)

    @property
    def _parallel(self) -> ParallelOps[Tensor]:
        return cast("ParallelOps[Tensor]", self.ops)
