"""The encoder of BERT, RoBERTa and XLM-RoBERTa, with or without a classifier."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from engine.contract import (
    Activation,
    Attend,
    Feature,
    Forward,
    LayerSpec,
    ModelInputs,
    ModelOutputs,
    ModelStep,
    Weight,
)
from engine.models.checkpoints.weights import concatenated, cut, derived
from engine.models.definition import Definition, activation_named, model_spec, refuse
from engine.models.layers.parts import Parts, Projection
from engine.models.pooling.heads import classifier

Tensor = TypeVar("Tensor")


@dataclass(frozen=True, kw_only=True)
class Encoder(Definition):
    root: str
    unused_positions: int
    token_types: int
    mlp_size: int
    activation: Activation
    norm_eps: float
    classifier: tuple[str, str]
    """Its two layers, which have a tanh between them."""

    def build(self, parts: Parts[Any]) -> Forward[Any]:
        return ModelStep(_Encoder(self, parts).run)


def encoder(config: Any, name: str, labels: int, takes_pairs: bool) -> Encoder:
    """With no labels it gives its hidden states."""
    refuse(config, add_cross_attention=False, position_embedding_type="absolute")
    heads = config.num_attention_heads
    size, uneven = divmod(config.hidden_size, heads)
    if uneven:
        raise ValueError("num_attention_heads must divide hidden_size.")
    layer = LayerSpec(
        heads=heads, kv_heads=heads, head_size=size, scale=size**-0.5, bidirectional=True
    )
    spec = model_spec(
        config, name, [layer] * config.num_hidden_layers, Feature.BIDIRECTIONAL_ATTENTION
    )
    if takes_pairs and config.type_vocab_size > 1:
        spec = replace(spec, requires=spec.requires | {Feature.ROPE_POSITIONS})
    if config.model_type == "bert":
        root, first, head = "bert", 0, ("bert.pooler.dense", "classifier")
    else:
        root, first = "roberta", config.pad_token_id + 1
        head = "classifier.dense", "classifier.out_proj"
    spare = ["embeddings.position_ids", "embeddings.token_type_ids"]
    if not labels or root != "bert":
        spare.append("pooler.")
    other_heads = "cls.", "lm_head.", "qa_outputs.", *(() if labels else ("classifier.",))
    return Encoder(
        spec=spec,
        max_positions=config.max_position_embeddings - first,
        unused=(*spare, *(f"{root}.{item}" for item in spare), *other_heads),
        aliases=(("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta")),
        root=root,
        unused_positions=first,
        token_types=config.type_vocab_size,
        mlp_size=config.intermediate_size,
        activation=activation_named(config.hidden_act),
        norm_eps=config.layer_norm_eps,
        classifier=head,
    )


def _norm(model: Encoder, parts: Parts[Tensor], name: str) -> Callable[[Tensor], Tensor]:
    weight, bias = (
        parts.ops.constant(parts.take(f"{name}.LayerNorm.{kind}", parts.width))
        for kind in ("weight", "bias")
    )
    return lambda x: parts.ops.layer_norm(x, weight, bias, model.norm_eps)


class _Encoder(Generic[Tensor]):
    def __init__(self, model: Encoder, parts: Parts[Tensor]) -> None:
        self._ops, width, name = parts.ops, parts.width, f"{model.root}.embeddings"
        self._has_pairs = Feature.ROPE_POSITIONS in parts.features
        self._take_rows = parts.take_logit_rows
        self._embed, _ = parts.embedding(
            parts.take(f"{name}.word_embeddings.weight", model.spec.vocab_size, width)
        )
        self._positions = parts.ops.constant(self._position_table(model, parts, name))
        self._norm = _norm(model, parts, name)
        self._layers = [_Layer(model, parts, index) for index in range(len(model.spec.layers))]
        self._head = None
        if model.head and model.head.labels:
            dense, last = model.classifier
            self._head = (
                classifier(parts, parts.projection(dense, width, width, bias=True)),
                classifier(parts, parts.projection(last, model.head.labels, width, bias=True)),
            )

    def _position_table(self, model: Encoder, parts: Parts[Tensor], name: str) -> Weight:
        """Each position plus the first token type, and for pairs then each plus the second."""
        first, width = model.unused_positions, parts.width
        stored = parts.take(
            f"{name}.position_embeddings.weight", first + model.max_positions, width
        )
        types = parts.take(f"{name}.token_type_embeddings.weight", model.token_types, width)

        def with_type(index: int, length: int) -> Weight:
            used = cut(stored, range(first, first + length))
            return derived(used, lambda rows: rows.float() + types.read()[index].float())

        if not self._has_pairs:
            return with_type(0, parts.max_model_len)
        return concatenated([with_type(0, model.max_positions), with_type(1, parts.max_model_len)])

    def run(self, inputs: ModelInputs[Tensor]) -> ModelOutputs[Tensor]:
        ops = self._ops
        rows = inputs.rope_positions if self._has_pairs else inputs.positions
        assert rows is not None
        x = self._norm(ops.add(self._embed(inputs.token_ids), ops.take_rows(self._positions, rows)))
        for layer in self._layers:
            attended = layer.attention(x, inputs.attend)
            if layer is self._layers[-1]:
                attended, x = (self._take_rows(item, inputs.logit_rows) for item in (attended, x))
            x = layer.feed_forward(attended, x)
        if self._head:
            dense, last = self._head
            x = last(ops.softcap(dense(x), 1.0))  # That is tanh.
        return ModelOutputs(logits=x)


class _Layer(Generic[Tensor]):
    def __init__(self, model: Encoder, parts: Parts[Tensor], index: int) -> None:
        self._ops, self._activation, self._index = parts.ops, model.activation, index
        prefix, span = f"{model.root}.encoder.layer.{index}", parts.shard.span
        width, mlp = parts.width, model.mlp_size

        def projection(name: str, outputs: int = width, inputs: int = width) -> Projection:
            return parts.projection(f"{prefix}.{name}", outputs, inputs, bias=True)

        qkv = [projection(f"attention.self.{name}") for name in ("query", "key", "value")]
        self._qkv = parts.heads(model.spec.layers[index], qkv)
        self._out = parts.summed_linear(projection("attention.output.dense"), span(width))
        self._after_attention = _norm(model, parts, f"{prefix}.attention.output")
        self._up = parts.linear(projection("intermediate.dense", mlp).outputs(span(mlp)))
        self._down = parts.summed_linear(projection("output.dense", width, mlp), span(mlp))
        self._after_mlp = _norm(model, parts, f"{prefix}.output")

    def attention(self, x: Tensor, attend: Attend[Tensor]) -> Tensor:
        return attend(self._index, *self._qkv(x))

    def feed_forward(self, attended: Tensor, residual: Tensor) -> Tensor:
        ops = self._ops
        x = self._after_attention(ops.add(residual, self._out(attended)))
        inner = ops.activation(self._up(x), self._activation)
        return self._after_mlp(ops.add(x, self._down(inner)))
