"""The decoder of GPT-2 and OPT: layer norms, learned positions and plain MLPs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from engine.contract import Activation, Attend, Forward, LayerSpec
from engine.models.checkpoints.weights import filled, sliced
from engine.models.definition import Definition, activation_named, model_spec, require_settings
from engine.models.layers.builder import Builder, Projection
from engine.models.pooling.heads import embedding_and_head

Tensor = TypeVar("Tensor")


@dataclass(frozen=True, kw_only=True)
class _Layout:
    """How a family stores its tensors."""

    root: str
    tokens: str
    positions: str
    position_offset: int
    layers: str
    norms: tuple[str, str]
    qkv: tuple[str, ...]
    out: str
    mlp: tuple[str, str]
    final_norm: str
    transposed: bool


_GPT2 = _Layout(
    root="transformer",
    tokens="wte",
    positions="wpe",
    position_offset=0,
    layers="h",
    norms=("ln_1", "ln_2"),
    qkv=("attn.c_attn",),
    out="attn.c_proj",
    mlp=("mlp.c_fc", "mlp.c_proj"),
    final_norm="ln_f",
    transposed=True,
)
_OPT = _Layout(
    root="model.decoder",
    tokens="embed_tokens",
    positions="embed_positions",
    position_offset=2,
    layers="layers",
    norms=("self_attn_layer_norm", "final_layer_norm"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    mlp=("fc1", "fc2"),
    final_norm="final_layer_norm",
    transposed=False,
)


@dataclass(frozen=True, kw_only=True)
class GptDecoder(Definition):
    layout: _Layout
    embedding_size: int
    mlp_size: int
    activation: Activation
    tied_embeddings: bool
    norm_eps: float = 1e-5
    bias: bool = True
    norms_first: bool = True
    """Pre-norm. If unset, each norm follows the residual add."""
    norm_weights: bool = True
    final_norm: bool = True

    def build(self, builder: Builder[Any]) -> Forward[Any]:
        return _Decoder(self, builder)

    def is_conv1d(self, name: str) -> bool:
        return self.layout.transposed and ".c_" in name


def gpt2(config: Any, name: str) -> GptDecoder:
    require_settings(config, add_cross_attention=False)
    layer = _layer_spec(config)
    scale = layer.scale if config.scale_attn_weights else 1.0
    layers = (
        replace(layer, scale=scale / (depth if config.scale_attn_by_inverse_layer_idx else 1))
        for depth in range(1, config.n_layer + 1)
    )
    return GptDecoder(
        spec=model_spec(config, name, layers),
        max_positions=config.n_positions,
        layout=_GPT2,
        embedding_size=config.n_embd,
        mlp_size=config.n_inner or 4 * config.n_embd,
        activation=activation_named(config.activation_function),
        tied_embeddings=config.tie_word_embeddings,
        norm_eps=config.layer_norm_epsilon,
    )


def opt(config: Any, name: str) -> GptDecoder:
    return GptDecoder(
        spec=model_spec(config, name, [_layer_spec(config)] * config.num_hidden_layers),
        max_positions=config.max_position_embeddings,
        layout=_OPT,
        embedding_size=config.word_embed_proj_dim,
        mlp_size=config.ffn_dim,
        activation=activation_named(config.activation_function),
        tied_embeddings=config.tie_word_embeddings,
        bias=config.enable_bias,
        norms_first=config.do_layer_norm_before,
        norm_weights=config.layer_norm_elementwise_affine,
        final_norm=config.do_layer_norm_before and not config._remove_final_layer_norm,
    )


def _layer_spec(config: Any) -> LayerSpec:
    heads = config.num_attention_heads
    head_size = config.hidden_size // heads
    return LayerSpec(heads=heads, kv_heads=heads, head_size=head_size, scale=head_size**-0.5)


def _norm(model: GptDecoder, builder: Builder[Tensor], name: str) -> Callable[[Tensor], Tensor]:
    width = model.spec.hidden_size
    weight, bias = (
        builder.ops.constant(
            builder.checkpoint.take(f"{name}.{kind}", width)
            if model.norm_weights
            else filled(f"{name}.{kind}", neutral, width)
        )
        for kind, neutral in (("weight", 1), ("bias", 0))
    )
    return lambda x: builder.ops.layer_norm(x, weight, bias, model.norm_eps)


def _identity(x: Tensor) -> Tensor:
    return x


class _Decoder(Generic[Tensor]):
    def __init__(self, model: GptDecoder, builder: Builder[Tensor]) -> None:
        self._builder, self._ops, layout, root = (
            builder,
            builder.ops,
            model.layout,
            model.layout.root,
        )
        hidden, embedding_size = model.spec.hidden_size, model.embedding_size
        first = layout.position_offset
        self._embed, self._lm_head = embedding_and_head(
            model.head,
            builder,
            f"{root}.{layout.tokens}.weight",
            model.spec.vocab_size,
            embedding_size,
            model.tied_embeddings,
        )
        positions = builder.checkpoint.take(
            f"{root}.{layout.positions}.weight", first + model.max_positions, hidden
        )
        used = range(first, first + builder.max_model_len)
        self._positions = builder.ops.constant(sliced(positions, used))
        self._project_in: Callable[[Tensor], Tensor] = _identity
        self._project_out: Callable[[Tensor], Tensor] = _identity
        self._norm: Callable[[Tensor], Tensor] = _identity
        if embedding_size != hidden:
            self._project_in = builder.linear(
                builder.projection(f"{root}.project_in", hidden, embedding_size)
            )
            self._project_out = builder.linear(
                builder.projection(f"{root}.project_out", embedding_size, hidden)
            )
        self._layers = [_Layer(model, builder, index) for index in range(len(model.spec.layers))]
        if model.final_norm:
            self._norm = _norm(model, builder, f"{root}.{layout.final_norm}")

    def __call__(
        self, token_ids: Tensor, positions: Tensor, logit_rows: Tensor, attend: Attend[Tensor]
    ) -> Tensor:
        ops = self._ops
        x = ops.add(
            self._project_in(self._embed(token_ids)), ops.take_rows(self._positions, positions)
        )
        for index, layer in enumerate(self._layers):
            attended = layer.attention(x, attend)
            if index == len(self._layers) - 1:
                attended, x = (self._builder.take_logit_rows(t, logit_rows) for t in (attended, x))
            x = layer.feed_forward(attended, x)
        return self._lm_head(self._project_out(self._norm(x)))


class _Layer(Generic[Tensor]):
    def __init__(self, model: GptDecoder, builder: Builder[Tensor], index: int) -> None:
        self._ops, self._activation, self._index = builder.ops, model.activation, index
        layout, hidden, mlp = model.layout, model.spec.hidden_size, model.mlp_size
        prefix = f"{layout.root}.{layout.layers}.{index}"

        def projection(name: str, outputs: int, inputs: int) -> Projection:
            if layout.transposed:
                return builder.conv1d(f"{prefix}.{name}", outputs, inputs)
            return builder.projection(f"{prefix}.{name}", outputs, inputs, model.bias)

        norms = [_norm(model, builder, f"{prefix}.{name}") for name in layout.norms]
        none: list[Callable[[Tensor], Tensor]] = [_identity] * 2
        self._before, self._after = (norms, none) if model.norms_first else (none, norms)
        if len(layout.qkv) == 1:
            qkv = projection(layout.qkv[0], 3 * hidden, hidden).split([hidden] * 3)
        else:
            qkv = [projection(name, hidden, hidden) for name in layout.qkv]
        self._qkv = builder.qkv_linear(model.spec.layers[index], qkv)
        span = builder.shard.span
        self._out = builder.row_parallel_linear(
            projection(layout.out, hidden, hidden), span(hidden)
        )
        self._up = builder.linear(projection(layout.mlp[0], mlp, hidden).slice_outputs(span(mlp)))
        self._down = builder.row_parallel_linear(projection(layout.mlp[1], hidden, mlp), span(mlp))

    def attention(self, x: Tensor, attend: Attend[Tensor]) -> Tensor:
        return attend(self._index, *self._qkv(self._before[0](x)))

    def feed_forward(self, attended: Tensor, residual: Tensor) -> Tensor:
        ops = self._ops
        x = self._after[0](ops.add(residual, self._out(attended)))
        inner = ops.activation(self._up(self._before[1](x)), self._activation)
        return self._after[1](ops.add(x, self._down(inner)))
