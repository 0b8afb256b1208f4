"""The layers that only Gemma 4 has."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import TypeVar

from engine.contract import Activation, Feature, Weight
from engine.models.checkpoints.weights import derived, sliced
from engine.models.definition import not_implemented
from engine.models.layers.builder import Builder
from engine.models.layers.experts import Experts
from engine.models.layers.layer import ForwardContext, Layer, LayerFn
from engine.models.layers.mlp import Mlp
from engine.models.layers.norm import RmsNorm, rms_norm
from engine.models.layers.router import Router
from engine.models.layers.vision import IS_TEXT

Tensor = TypeVar("Tensor")

_PER_LAYER_INPUTS = "per_layer_inputs"


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding(Layer):
    """Per-layer embeddings (PLE): a small input for each layer, from the token id and embedding."""

    rows: int
    layers: int
    size: int
    norm_eps: float
    pad_id: int
    """Image tokens are looked up as this id."""

    def build(self, builder: Builder[Tensor]) -> LayerFn[Tensor]:
        ops, primitives, total = builder.ops, builder.primitives, self.layers * self.size
        embed = self._embedding(builder)
        project = builder.linear(
            builder.projection("model.per_layer_model_projection", total, builder.hidden_size)
        )
        norm = RmsNorm("model.per_layer_projection_norm", self.norm_eps).build(builder, self.size)

        def run(x: Tensor, context: ForwardContext[Tensor]) -> Tensor:
            projected = ops.scale(project(x), builder.hidden_size**-0.5)
            normed = norm(primitives.reshape(projected, [self.layers, self.size]))
            embedded = ops.scale(embed(context), self.size**0.5)
            both = ops.add(primitives.reshape(normed, [total]), embedded)
            context.saved[_PER_LAYER_INPUTS] = ops.scale(both, 2**-0.5)
            return x

        return run

    def _embedding(self, builder: Builder[Tensor]) -> Callable[[ForwardContext[Tensor]], Tensor]:
        ops, binary, total = builder.ops, builder.primitives.binary, self.layers * self.size
        table = builder.take("model.embed_tokens_per_layer.weight", self.rows, total)
        embed, _ = builder.embedding(table)
        if Feature.INPUT_EMBEDDINGS not in builder.features:
            return lambda context: embed(context.inputs.token_ids)
        row = sliced(table, range(self.pad_id, self.pad_id + 1))
        pad = ops.constant(Weight(name=row.name, shape=(total,), read=lambda: row.read()[0]))

        def with_images(context: ForwardContext[Tensor]) -> Tensor:
            own, is_text = embed(context.inputs.token_ids), context.saved[IS_TEXT]
            is_image = binary(binary(is_text, -1.0, "multiply"), 1.0, "add")
            pads = binary(binary(own, 0.0, "multiply"), pad, "add")
            return ops.add(binary(own, is_text, "multiply"), binary(pads, is_image, "multiply"))

        return with_images


@dataclass(frozen=True, kw_only=True)
class PerLayerInput(Layer):
    """Gates this layer's slice of the per-layer embeddings, and projects it to the hidden size."""

    name: str
    index: int
    size: int
    activation: Activation

    def requires(self, features: Set[Feature]) -> set[Feature]:
        return {Feature.PRIMITIVES}

    def build(self, builder: Builder[Tensor]) -> LayerFn[Tensor]:
        primitives, name, size = builder.primitives, self.name, self.size
        gate = builder.linear(
            builder.projection(f"{name}.per_layer_input_gate", size, builder.hidden_size)
        )
        widen = builder.linear(
            builder.projection(f"{name}.per_layer_projection", builder.hidden_size, size)
        )

        def run(x: Tensor, context: ForwardContext[Tensor]) -> Tensor:
            own = primitives.narrow(context.saved[_PER_LAYER_INPUTS], self.index * size, size)
            gate_values = builder.ops.activation(gate(x), self.activation)
            return widen(primitives.binary(gate_values, context.needed_rows(own), "multiply"))

        return run


@dataclass(frozen=True, kw_only=True)
class ParallelMlpAndExperts(Layer):
    """A dense MLP and routed experts in parallel, each between its own norms."""

    name: str
    mlp: Mlp
    router: Router
    experts: Experts
    norm_eps: float

    def requires(self, features: Set[Feature]) -> set[Feature]:
        return {Feature.ROUTED_EXPERTS, Feature.PRIMITIVES}

    def build(self, builder: Builder[Tensor]) -> LayerFn[Tensor]:
        def norm(name: str) -> Callable[[Tensor], Tensor]:
            return RmsNorm(f"{self.name}.{name}", self.norm_eps).build(builder, builder.hidden_size)

        mlp, route = self.mlp.build(builder), self._route(builder)
        mix = self.experts.mix(builder, self.router, builder.hidden_size)
        before_mlp, before_experts = (norm(f"pre_feedforward_layernorm{x}") for x in ("", "_2"))
        after_mlp, after_experts = (norm(f"post_feedforward_layernorm_{x}") for x in (1, 2))

        def run(x: Tensor, context: ForwardContext[Tensor]) -> Tensor:
            mixed = builder.all_reduce(mix(before_experts(x), route(x)))
            return builder.ops.add(after_mlp(mlp(before_mlp(x), context)), after_experts(mixed))

        return run

    def _route(self, builder: Builder[Tensor]) -> Callable[[Tensor], Tensor]:
        primitives, width = builder.primitives, builder.hidden_size
        stored = builder.take(f"{self.name}.router.scale", width)
        norm = rms_norm(builder, derived(stored, lambda x: x.float() * width**-0.5), self.norm_eps)
        per_expert = builder.take(f"{self.name}.router.per_expert_scale", self.router.num_experts)
        if per_expert.read().min() < 0:  # `RoutedExpertOps.dispatch` takes no negative weight.
            raise not_implemented(f"a negative value in {per_expert.name}")
        weights, scales = self.router.weights(builder), primitives.float32_constant(per_expert)
        return lambda x: primitives.binary(weights(norm(x)), scales, "multiply")
