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
from engine.models.checkpoints.weights import concatenated, derived, sliced
from engine.models.definition import Definition, activation_named, model_spec, require_settings
from engine.models.layers.builder import Builder, Projection
from engine.models.pooling.heads import classifier

Tensor = TypeVar("Tensor")


@dataclass(frozen=True, kw_only=True)
class Encoder(Definition):
    root: str
    position_offset: int
    token_types: int
    mlp_size: int
    activation: Activation
    norm_eps: float
    classifier: tuple[str, str]
    """The names of the classifier's two layers, which have a tanh between them."""

    def build(self, builder: Builder[Any]) -> Forward[Any]:
        return ModelStep(_Encoder(self, builder).run)


def encoder(config: Any, name: str, labels: int, takes_pairs: bool) -> Encoder:
    """With `labels` 0, it returns its hidden states."""
    require_settings(config, add_cross_attention=False, position_embedding_type="absolute")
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
    ignored = ["embeddings.position_ids", "embeddings.token_type_ids"]
    if not labels or root != "bert":
        ignored.append("pooler.")
    other_heads = "cls.", "lm_head.", "qa_outputs.", *(() if labels else ("classifier.",))
    return Encoder(
        spec=spec,
        max_positions=config.max_position_embeddings - first,
        unused=(*ignored, *(f"{root}.{item}" for item in ignored), *other_heads),
        aliases=(("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta")),
        root=root,
        position_offset=first,
        token_types=config.type_vocab_size,
        mlp_size=config.intermediate_size,
        activation=activation_named(config.hidden_act),
        norm_eps=config.layer_norm_eps,
        classifier=head,
    )


def _norm(model: Encoder, builder: Builder[Tensor], name: str) -> Callable[[Tensor], Tensor]:
    weight, bias = (
        builder.ops.constant(builder.take(f"{name}.LayerNorm.{kind}", builder.hidden_size))
        for kind in ("weight", "bias")
    )
    return lambda x: builder.ops.layer_norm(x, weight, bias, model.norm_eps)


class _Encoder(Generic[Tensor]):
    def __init__(self, model: Encoder, builder: Builder[Tensor]) -> None:
        self._ops, width, name = builder.ops, builder.hidden_size, f"{model.root}.embeddings"
        self._has_pairs = Feature.ROPE_POSITIONS in builder.features
        self._take_rows = builder.take_logit_rows
        self._embed, _ = builder.embedding(
            builder.take(f"{name}.word_embeddings.weight", model.spec.vocab_size, width)
        )
        self._positions = builder.ops.constant(self._position_table(model, builder, name))
        self._norm = _norm(model, builder, name)
        self._layers = [_Layer(model, builder, index) for index in range(len(model.spec.layers))]
        self._head = None
        if model.head and model.head.labels:
            dense, last = model.classifier
            self._head = (
                classifier(builder, builder.projection(dense, width, width, bias=True)),
                classifier(builder, builder.projection(last, model.head.labels, width, bias=True)),
            )

    def _position_table(self, model: Encoder, builder: Builder[Tensor], name: str) -> Weight:
        """Position embeddings plus token type 0. For pairs, a second section has token type 1."""
        first, width = model.position_offset, builder.hidden_size
        stored = builder.take(
            f"{name}.position_embeddings.weight", first + model.max_positions, width
        )
        types = builder.take(f"{name}.token_type_embeddings.weight", model.token_types, width)

        def with_type(index: int, length: int) -> Weight:
            used = sliced(stored, range(first, first + length))
            return derived(used, lambda rows: rows.float() + types.read()[index].float())

        if not self._has_pairs:
            return with_type(0, builder.max_model_len)
        return concatenated(
            [with_type(0, model.max_positions), with_type(1, builder.max_model_len)]
        )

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
            x = last(ops.softcap(dense(x), 1.0))  # A softcap of 1 is tanh.
        return ModelOutputs(logits=x)


class _Layer(Generic[Tensor]):
    def __init__(self, model: Encoder, builder: Builder[Tensor], index: int) -> None:
        self._ops, self._activation, self._index = builder.ops, model.activation, index
        prefix, span = f"{model.root}.encoder.layer.{index}", builder.shard.span
        width, mlp = builder.hidden_size, model.mlp_size

        def projection(name: str, outputs: int = width, inputs: int = width) -> Projection:
            return builder.projection(f"{prefix}.{name}", outputs, inputs, bias=True)

        qkv = [projection(f"attention.self.{name}") for name in ("query", "key", "value")]
        self._qkv = builder.qkv_linear(model.spec.layers[index], qkv)
        self._out = builder.row_parallel_linear(projection("attention.output.dense"), span(width))
        self._after_attention = _norm(model, builder, f"{prefix}.attention.output")
        self._up = builder.linear(projection("intermediate.dense", mlp).slice_outputs(span(mlp)))
        self._down = builder.row_parallel_linear(projection("output.dense", width, mlp), span(mlp))
        self._after_mlp = _norm(model, builder, f"{prefix}.output")

    def attention(self, x: Tensor, attend: Attend[Tensor]) -> Tensor:
        return attend(self._index, *self._qkv(x))

    def feed_forward(self, attended: Tensor, residual: Tensor) -> Tensor:
        ops = self._ops
        x = self._after_attention(ops.add(residual, self._out(attended)))
        inner = ops.activation(self._up(x), self._activation)
        return self._after_mlp(ops.add(x, self._down(inner)))
