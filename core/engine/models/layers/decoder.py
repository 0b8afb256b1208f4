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
from engine.models.layers.layer import ForwardContext, Layer
from engine.models.layers.norm import Norm
from engine.models.layers.parts import Parts
from engine.models.layers.vision import ImageMerger, Vision
from engine.models.pooling.heads import vocabulary
from engine.models.sharding import Shard, check_divides

Tensor = TypeVar("Tensor")


@dataclass(frozen=True)
class Block:
    """`x + scale * after(layer(before(x)))`"""

    before: Norm | None
    layer: Layer
    after: Norm | None = None
    scale: float = 1.0
    sum_scale: str | None = None
    """The name of a stored number that multiplies the sum."""


@dataclass(frozen=True, kw_only=True)
class Decoder(Definition):
    blocks: tuple[Block, ...]
    final_norm: Norm
    tied_embeddings: bool
    embedding: str = "model.embed_tokens"
    embedding_scale: float = 1.0
    after_embedding: Layer | None = None
    """It sees the embedded tokens, and may save something in the step for later layers."""
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    vision: Vision | None = None
    """Of a checkpoint with a vision tower."""
    takes_images: bool = False
    """It does so on a platform that has all that `vision` requires, and is else text only."""

    def share(self, ranks: int, features: Set[Feature]) -> ModelSpec:
        check_divides(with_blocks(self.spec, self.blocks, Shard(), features), ranks)
        spec = with_blocks(self.spec, self.blocks, Shard(0, ranks), features)
        if self.takes_images and self.vision and self.vision.requires <= features:
            return self.vision.added_to(spec)
        return spec

    def build(self, parts: Parts[Any]) -> Forward[Any]:
        return ModelStep(_Decoder(self, parts).run)


def with_blocks(
    spec: ModelSpec, blocks: Sequence[Block], shard: Shard, features: Set[Feature]
) -> ModelSpec:
    """With the caches and the features that these blocks need."""
    caches = [cache for block in blocks for cache in block.layer.caches(shard, features)]
    return replace(
        spec,
        layers=tuple(cache for cache in caches if isinstance(cache, LayerSpec)),
        states=tuple(cache for cache in caches if not isinstance(cache, LayerSpec)),
        requires=frozenset(need for block in blocks for need in block.layer.requires(features)),
    )


class _Decoder(Generic[Tensor]):
    def __init__(self, model: Decoder, parts: Parts[Tensor]) -> None:
        self._model, self._parts, self._ops, self._ropes = model, parts, parts.ops, parts.ropes
        self._embed, self._unembed = vocabulary(
            model.head,
            parts,
            f"{model.embedding}.weight",
            model.spec.vocab_size,
            parts.width,
            model.tied_embeddings,
        )
        self._images = None
        if model.vision and Feature.INPUT_EMBEDDINGS in parts.features:
            self._images = ImageMerger(model.vision, parts)
        self._after_embedding = (
            model.after_embedding.build(parts) if model.after_embedding else None
        )
        self._blocks = [_Block(block, parts) for block in model.blocks]
        self._last_with_cache = max(
            index
            for index, block in enumerate(model.blocks)
            if block.layer.caches(parts.shard, parts.features)
        )
        self._final_norm = _InputNorm(model.final_norm, parts)

    def run(self, inputs: ModelInputs[Tensor]) -> ModelOutputs[Tensor]:
        ops, model = self._ops, self._model
        step = ForwardContext(self._parts, inputs, self._ropes.cos_sin(inputs))
        x, residual = _scaled(ops, self._embed(inputs.token_ids), model.embedding_scale), None
        if self._images is not None:
            x = self._images.embedded(x, step)
        if self._after_embedding is not None:
            x = self._after_embedding(x, step)
        for index, block in enumerate(self._blocks):
            x, residual = block.run(x, residual, step, index == self._last_with_cache)
            if self._images is not None and index % 2:  # Attention and an MLP make a layer.
                x = self._images.after_layer(index // 2, x, step)
        x, _ = self._final_norm.run(x, residual)
        logits = _scaled(ops, self._unembed(x), model.logit_scale)
        if model.logit_softcap:
            logits = ops.softcap(logits, model.logit_softcap)
        return ModelOutputs(logits=logits)


class _Block(Generic[Tensor]):
    """It leaves its output beside the residual, so that one op adds them and takes the norm."""

    def __init__(self, block: Block, parts: Parts[Tensor]) -> None:
        self._ops, self._scale = parts.ops, block.scale
        self._before = _InputNorm(block.before, parts)
        self._layer = block.layer.build(parts)
        self._after = block.after.build(parts, parts.width) if block.after else None
        self._sum_scale = float(parts.take(block.sum_scale, 1).read()) if block.sum_scale else 1.0

    def run(
        self,
        x: Tensor,
        residual: Tensor | None,
        step: ForwardContext[Tensor],
        last_with_cache: bool,
    ) -> tuple[Tensor, Tensor | None]:
        ops = self._ops
        x, residual = self._before.run(x, residual)
        if last_with_cache:
            step.only_logit_rows = True
        x = self._layer(x, step)
        if last_with_cache:
            residual = step.wanted_rows(residual)
        if self._after is not None:
            x = self._after(x)
        x = _scaled(ops, x, self._scale)
        if self._sum_scale != 1:
            return ops.scale(ops.add(x, residual), self._sum_scale), None
        return x, residual


class _InputNorm(Generic[Tensor]):
    def __init__(self, norm: Norm | None, parts: Parts[Tensor]) -> None:
        self._ops, self._eps = parts.ops, norm.eps if norm else 0.0
        self._weight = parts.ops.constant(norm.weight(parts, parts.width)) if norm else None

    def run(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """The norm of the sum, and the sum."""
        if self._weight is None:
            total = x if residual is None else self._ops.add(x, residual)
            return total, total
        if residual is None:
            return self._ops.rms_norm(x, self._weight, self._eps), x
        return self._ops.add_rms_norm(x, residual, self._weight, self._eps)


def _scaled(ops: Ops[Tensor], x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.scale(x, factor)
