"""The layers that only Gemma 4 has."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import TypeVar

from engine.contract import Activation, Feature, Weight
from engine.models.checkpoints.weights import cut, derived
from engine.models.definition import not_implemented
from engine.models.layers.experts import Experts
from engine.models.layers.layer import ForwardContext, Layer, Run
from engine.models.layers.mlp import Mlp
from engine.models.layers.norm import Norm, rms_norm
from engine.models.layers.parts import Parts
from engine.models.layers.router import Router
from engine.models.layers.vision import IS_TEXT

Tensor = TypeVar("Tensor")

_PER_LAYER_INPUTS = "per_layer_inputs"


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding(Layer):
    """Makes a small input for each layer from the token's id and from its embedding."""

    rows: int
    layers: int
    size: int
    norm_eps: float
    pad_id: int
    """The tokens of an image count as this one."""

    def build(self, parts: Parts[Tensor]) -> Run[Tensor]:
        ops, primitives, total = parts.ops, parts.primitives, self.layers * self.size
        embed = self._embedding(parts)
        project = parts.linear(
            parts.projection("model.per_layer_model_projection", total, parts.width)
        )
        norm = Norm("model.per_layer_projection_norm", self.norm_eps).build(parts, self.size)

        def run(x: Tensor, step: ForwardContext[Tensor]) -> Tensor:
            projected = ops.scale(project(x), parts.width**-0.5)
            normed = norm(primitives.reshape(projected, [self.layers, self.size]))
            embedded = ops.scale(embed(step), self.size**0.5)
            both = ops.add(primitives.reshape(normed, [total]), embedded)
            step.saved[_PER_LAYER_INPUTS] = ops.scale(both, 2**-0.5)
            return x

        return run

    def _embedding(self, parts: Parts[Tensor]) -> Callable[[ForwardContext[Tensor]], Tensor]:
        ops, binary, total = parts.ops, parts.primitives.binary, self.layers * self.size
        table = parts.take("model.embed_tokens_per_layer.weight", self.rows, total)
        embed, _ = parts.embedding(table)
        if Feature.INPUT_EMBEDDINGS not in parts.features:
            return lambda step: embed(step.inputs.token_ids)
        row = cut(table, range(self.pad_id, self.pad_id + 1))
        pad = ops.constant(Weight(name=row.name, shape=(total,), read=lambda: row.read()[0]))

        def with_images(step: ForwardContext[Tensor]) -> Tensor:
            own, is_text = embed(step.inputs.token_ids), step.saved[IS_TEXT]
            is_image = binary(binary(is_text, -1.0, "multiply"), 1.0, "add")
            pads = binary(binary(own, 0.0, "multiply"), pad, "add")
            return ops.add(binary(own, is_text, "multiply"), binary(pads, is_image, "multiply"))

        return with_images


@dataclass(frozen=True, kw_only=True)
class PerLayerInput(Layer):
    """Gates this layer's part of those inputs, and widens it."""

    name: str
    index: int
    size: int
    activation: Activation

    def requires(self, features: Set[Feature]) -> set[Feature]:
        return {Feature.PRIMITIVES}

    def build(self, parts: Parts[Tensor]) -> Run[Tensor]:
        primitives, name, size = parts.primitives, self.name, self.size
        gate = parts.linear(parts.projection(f"{name}.per_layer_input_gate", size, parts.width))
        widen = parts.linear(parts.projection(f"{name}.per_layer_projection", parts.width, size))

        def run(x: Tensor, step: ForwardContext[Tensor]) -> Tensor:
            own = primitives.narrow(step.saved[_PER_LAYER_INPUTS], self.index * size, size)
            opening = parts.ops.activation(gate(x), self.activation)
            return widen(primitives.binary(opening, step.wanted_rows(own), "multiply"))

        return run


@dataclass(frozen=True, kw_only=True)
class MlpBesideExperts(Layer):
    """The sum of an MLP and routed experts, each between norms of its own."""

    name: str
    mlp: Mlp
    router: Router
    experts: Experts
    norm_eps: float

    def requires(self, features: Set[Feature]) -> set[Feature]:
        return {Feature.ROUTED_EXPERTS, Feature.PRIMITIVES}

    def build(self, parts: Parts[Tensor]) -> Run[Tensor]:
        def norm(name: str) -> Callable[[Tensor], Tensor]:
            return Norm(f"{self.name}.{name}", self.norm_eps).build(parts, parts.width)

        mlp, route = self.mlp.build(parts), self._route(parts)
        mix = self.experts.mix(parts, self.router, parts.width)
        before_mlp, before_experts = (norm(f"pre_feedforward_layernorm{x}") for x in ("", "_2"))
        after_mlp, after_experts = (norm(f"post_feedforward_layernorm_{x}") for x in (1, 2))

        def run(x: Tensor, step: ForwardContext[Tensor]) -> Tensor:
            mixed = parts.summed(mix(before_experts(x), route(x)))
            return parts.ops.add(after_mlp(mlp(before_mlp(x), step)), after_experts(mixed))

        return run

    def _route(self, parts: Parts[Tensor]) -> Callable[[Tensor], Tensor]:
        primitives, width = parts.primitives, parts.width
        stored = parts.take(f"{self.name}.router.scale", width)
        norm = rms_norm(parts, derived(stored, lambda x: x.float() * width**-0.5), self.norm_eps)
        per_expert = parts.take(f"{self.name}.router.per_expert_scale", self.router.count)
        if per_expert.read().min() < 0:  # `RoutedExpertOps.dispatch` takes no negative weight.
            raise not_implemented(f"a negative value in {per_expert.name}")
        weights, scales = self.router.weights(parts), primitives.float32_constant(per_expert)
        return lambda x: primitives.binary(weights(norm(x)), scales, "multiply")
