"""The Llama family."""

from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from engine.contract import Activation, Attend, Forward, LayerSpec, ModelSpec, Ops
from engine.models.checkpoint import Checkpoint, concatenated
from engine.models.family import activation_named
from engine.models.rope import Rope

Tensor = TypeVar("Tensor")


@dataclass(frozen=True, kw_only=True)
class Llama:
    spec: ModelSpec
    max_positions: int
    mlp_size: int
    activation: Activation
    norm_eps: float
    rope: Rope
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool

    @classmethod
    def from_config(cls, config: Any) -> Self:
        layer = LayerSpec(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=config.head_dim,
            scale=config.head_dim**-0.5,
        )
        return cls(
            spec=ModelSpec(
                architecture="LlamaForCausalLM",
                vocab_size=config.vocab_size,
                hidden_size=config.hidden_size,
                layers=(layer,) * config.num_hidden_layers,
                stored_dtype=str(config.dtype or "float32").removeprefix("torch."),
            ),
            max_positions=config.max_position_embeddings,
            mlp_size=config.intermediate_size,
            activation=activation_named(config.hidden_act),
            norm_eps=config.rms_norm_eps,
            rope=Rope(config.head_dim, config.rope_parameters),
            attention_bias=config.attention_bias,
            mlp_bias=config.mlp_bias,
            tied_embeddings=config.tie_word_embeddings,
        )

    def build(self, ops: Ops[Any], checkpoint: Checkpoint, max_model_len: int) -> Forward[Any]:
        return _Decoder(self, ops, checkpoint, max_model_len)


class _Decoder(Generic[Tensor]):
    def __init__(
        self, model: Llama, ops: Ops[Tensor], checkpoint: Checkpoint, max_model_len: int
    ) -> None:
        self._ops, self._eps = ops, model.norm_eps
        table_shape = model.spec.vocab_size, model.spec.hidden_size
        self._embedding = ops.matrix(checkpoint.take("model.embed_tokens.weight", *table_shape))
        self._cos, self._sin = map(ops.constant, model.rope.tables(max_model_len))
        self._layers = [
            _Layer(model, ops, checkpoint, index) for index in range(len(model.spec.layers))
        ]
        self._norm = ops.constant(checkpoint.take("model.norm.weight", model.spec.hidden_size))
        if model.tied_embeddings:
            checkpoint.discard("lm_head.weight")
            self._head = self._embedding
        else:
            self._head = ops.matrix(checkpoint.take("lm_head.weight", *table_shape))

    def __call__(
        self, token_ids: Tensor, positions: Tensor, logit_rows: Tensor, attend: Attend[Tensor]
    ) -> Tensor:
        ops = self._ops
        cos, sin = ops.take_rows(self._cos, positions), ops.take_rows(self._sin, positions)
        x, residual = ops.embedding(token_ids, self._embedding), None
        for layer in self._layers:
            x, residual = layer.attention(x, residual, cos, sin, attend)
            if layer is self._layers[-1]:
                # The cache is written, so only the rows that give logits matter from here on.
                x, residual = ops.take_rows(x, logit_rows), ops.take_rows(residual, logit_rows)
            x, residual = layer.feed_forward(x, residual)
        assert residual is not None
        x, _ = ops.add_rms_norm(x, residual, self._norm, self._eps)
        return ops.linear(x, self._head, None)


class _Layer(Generic[Tensor]):
    """Each half leaves its output beside the residual, for the next norm to add them."""

    def __init__(self, model: Llama, ops: Ops[Tensor], checkpoint: Checkpoint, index: int) -> None:
        self._ops, self._model, self._index = ops, model, index
        self._spec = spec = model.spec.layers[index]
        hidden, mlp = model.spec.hidden_size, model.mlp_size
        q_size, kv_size = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        prefix = f"model.layers.{index}"

        def norm(name: str) -> Tensor:
            return ops.constant(checkpoint.take(f"{prefix}.{name}.weight", hidden))

        def fused(block: str, inputs: int, bias: bool, **outputs: int) -> tuple[Any, Tensor | None]:
            sizes = {f"{prefix}.{block}.{name}_proj": size for name, size in outputs.items()}
            weights = [checkpoint.take(f"{name}.weight", n, inputs) for name, n in sizes.items()]
            matrix = ops.matrix(concatenated(weights))
            if not bias:
                return matrix, None
            biases = [checkpoint.take(f"{name}.bias", n) for name, n in sizes.items()]
            return matrix, ops.constant(concatenated(biases))

        self._attention_norm = norm("input_layernorm")
        self._qkv = fused("self_attn", hidden, model.attention_bias, q=q_size, k=kv_size, v=kv_size)
        self._out = fused("self_attn", q_size, model.attention_bias, o=hidden)
        self._mlp_norm = norm("post_attention_layernorm")
        self._gate_up = fused("mlp", hidden, model.mlp_bias, gate=mlp, up=mlp)
        self._down = fused("mlp", mlp, model.mlp_bias, down=hidden)

    def attention(
        self, x: Tensor, residual: Tensor | None, cos: Tensor, sin: Tensor, attend: Attend[Tensor]
    ) -> tuple[Tensor, Tensor]:
        ops, spec, eps = self._ops, self._spec, self._model.norm_eps
        if residual is None:
            x, residual = ops.rms_norm(x, self._attention_norm, eps), x
        else:
            x, residual = ops.add_rms_norm(x, residual, self._attention_norm, eps)
        counts = spec.heads, spec.kv_heads, spec.kv_heads
        q, k, v = ops.split_heads(ops.linear(x, *self._qkv), counts, spec.head_size)
        q, k = ops.rope(q, k, cos, sin)
        return attend(self._index, q, k, v), residual

    def feed_forward(self, attended: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        ops = self._ops
        x = ops.linear(attended, *self._out)
        x, residual = ops.add_rms_norm(x, residual, self._mlp_norm, self._model.norm_eps)
        x = ops.gated_activation(ops.linear(x, *self._gate_up), self._model.activation)
        return ops.linear(x, *self._down), residual
