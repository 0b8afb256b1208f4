"""A stack of residual blocks between an embedding and a head."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from engine.contract import (
    Feature,
    Forward,
    LayerSpec,
    ModelInputs,
    ModelOutputs,
    ModelSpec,
    ModelStep,
    Ops,
)
from engine.models.definition import Definition
from engine.models.layers.builder import Builder
from engine.models.layers.layer import ForwardContext, Layer
from engine.models.layers.norm import RmsNorm
from engine.models.layers.vision import ImageMerger, Vision
from engine.models.pooling.heads import embedding_and_head
from engine.models.sharding import Shard, check_divides

Tensor = TypeVar("Tensor")


@dataclass(frozen=True)
class Block:
    """`x + scale * post_norm(layer(pre_norm(x)))`"""

    pre_norm: RmsNorm | None
    layer: Layer
    post_norm: RmsNorm | None = None
    scale: float = 1.0
    output_scalar: str | None = None
    """The name of a scalar in the checkpoint that multiplies the block's output."""


@dataclass(frozen=True, kw_only=True)
class Decoder(Definition):
    blocks: tuple[Block, ...]
    final_norm: RmsNorm
    tied_embeddings: bool
    embedding: str = "model.embed_tokens"
    embedding_scale: float = 1.0
    after_embedding: Layer | None = None
    """Runs on the embeddings, and may save tensors in the context for later layers."""
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    vision: Vision | None = None
    """Set if the checkpoint has a vision tower."""
    takes_images: bool = False
    """Images are on if the platform also has all of `vision.requires`."""

    def share(self, ranks: int, features: Set[Feature]) -> ModelSpec:
        check_divides(with_blocks(self.spec, self.blocks, Shard(), features), ranks)
        spec = with_blocks(self.spec, self.blocks, Shard(0, ranks), features)
        if self.takes_images and self.vision and self.vision.requires <= features:
            return self.vision.added_to(spec)
        return spec

    def build(self, builder: Builder[Any]) -> Forward[Any]:
        return ModelStep(_Decoder(self, builder).run)


def with_blocks(
    spec: ModelSpec, blocks: Sequence[Block], shard: Shard, features: Set[Feature]
) -> ModelSpec:
    """The spec with the caches and the features that these blocks need."""
    caches = [cache for block in blocks for cache in block.layer.caches(shard, features)]
    return replace(
        spec,
        layers=tuple(cache for cache in caches if isinstance(cache, LayerSpec)),
        states=tuple(cache for cache in caches if not isinstance(cache, LayerSpec)),
        requires=frozenset(need for block in blocks for need in block.layer.requires(features)),
    )


class _Decoder(Generic[Tensor]):
    def __init__(self, model: Decoder, builder: Builder[Tensor]) -> None:
        self._model, self._builder, self._ops, self._ropes = (
            model,
            builder,
            builder.ops,
            builder.ropes,
        )
        self._embed, self._lm_head = embedding_and_head(
            model.head,
            builder,
            f"{model.embedding}.weight",
            model.spec.vocab_size,
            builder.hidden_size,
            model.tied_embeddings,
        )
        self._images = None
        if model.vision and Feature.INPUT_EMBEDDINGS in builder.features:
            self._images = ImageMerger(model.vision, builder)
        self._after_embedding = (
            model.after_embedding.build(builder) if model.after_embedding else None
        )
        self._blocks = [_Block(block, builder) for block in model.blocks]
        self._last_with_cache = max(
            index
            for index, block in enumerate(model.blocks)
            if block.layer.caches(builder.shard, builder.features)
        )
        self._final_norm = _InputNorm(model.final_norm, builder)

    def run(self, inputs: ModelInputs[Tensor]) -> ModelOutputs[Tensor]:
        ops, model = self._ops, self._model
        context = ForwardContext(self._builder, inputs, self._ropes.cos_sin(inputs))
        x, residual = _scaled(ops, self._embed(inputs.token_ids), model.embedding_scale), None
        if self._images is not None:
            x = self._images.embedded(x, context)
        if self._after_embedding is not None:
            x = self._after_embedding(x, context)
        for index, block in enumerate(self._blocks):
            x, residual = block.run(x, residual, context, index == self._last_with_cache)
            if self._images is not None and index % 2:  # Attention and an MLP make a layer.
                x = self._images.after_layer(index // 2, x, context)
        x, _ = self._final_norm.run(x, residual)
        logits = _scaled(ops, self._lm_head(x), model.logit_scale)
        if model.logit_softcap:
            logits = ops.softcap(logits, model.logit_softcap)
        return ModelOutputs(logits=logits)


class _Block(Generic[Tensor]):
    """Returns its output and the residual apart, so that the next block can fuse add and norm."""

    def __init__(self, block: Block, builder: Builder[Tensor]) -> None:
        self._ops, self._scale = builder.ops, block.scale
        self._pre_norm = _InputNorm(block.pre_norm, builder)
        self._layer = block.layer.build(builder)
        self._post_norm = (
            block.post_norm.build(builder, builder.hidden_size) if block.post_norm else None
        )
        self._output_scalar = (
            float(builder.take(block.output_scalar, 1).read()) if block.output_scalar else 1.0
        )

    def run(
        self,
        x: Tensor,
        residual: Tensor | None,
        context: ForwardContext[Tensor],
        last_with_cache: bool,
    ) -> tuple[Tensor, Tensor | None]:
        ops = self._ops
        x, residual = self._pre_norm.run(x, residual)
        if last_with_cache:
            context.only_logit_rows = True
        x = self._layer(x, context)
        if last_with_cache:
            residual = context.needed_rows(residual)
        if self._post_norm is not None:
            x = self._post_norm(x)
        x = _scaled(ops, x, self._scale)
        if self._output_scalar != 1:
            return ops.scale(ops.add(x, residual), self._output_scalar), None
        return x, residual


class _InputNorm(Generic[Tensor]):
    def __init__(self, norm: RmsNorm | None, builder: Builder[Tensor]) -> None:
        self._ops, self._eps = builder.ops, norm.eps if norm else 0.0
        self._weight = (
            builder.ops.constant(norm.weight(builder, builder.hidden_size)) if norm else None
        )

    def run(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns `norm(x + residual)` and `x + residual`."""
        if self._weight is None:
            total = x if residual is None else self._ops.add(x, residual)
            return total, total
        if residual is None:
            return self._ops.rms_norm(x, self._weight, self._eps), x
        return self._ops.add_rms_norm(x, residual, self._weight, self._eps)


def _scaled(ops: Ops[Tensor], x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.scale(x, factor)
