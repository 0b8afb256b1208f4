"""The decoder of Llama and its relatives: RMS norms, rotary positions and gated MLPs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from engine.contract import Activation, Attend, Forward, ModelSpec
from engine.models.checkpoints.weights import derived
from engine.models.families.experts import Experts
from engine.models.families.parts import Parts, Projection
from engine.models.families.rope import Rope

Tensor = TypeVar("Tensor")


@dataclass(frozen=True, kw_only=True)
class RotaryDecoder:
    spec: ModelSpec
    ropes: tuple[Rope, ...]
    """One for each layer."""
    mlp_size: int
    activation: Activation
    norm_eps: float
    tied_embeddings: bool
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    """Queries and keys are normalised, head by head."""
    output_norms: bool = False
    """So are the outputs of attention and of the MLP, before they join the residual."""
    norms_from_zero: bool = False
    """A norm's weight is stored less 1."""
    stored_fused: bool = False
    """The checkpoint has `qkv_proj` and `gate_up_proj`."""
    embedding_scale: float | None = None
    logit_softcap: float | None = None
    experts: Experts | None = None

    @property
    def max_positions(self) -> int:
        return max(rope.max_positions for rope in self.ropes)

    def build(self, parts: Parts[Any], max_model_len: int) -> Forward[Any]:
        return _Decoder(self, parts, max_model_len)


def _norm(model: RotaryDecoder, parts: Parts[Tensor], name: str, width: int) -> Tensor:
    weight = parts.checkpoint.take(f"{name}.weight", width)
    if model.norms_from_zero:
        # Added in float32, whatever the stored precision, so that it is rounded once at most.
        weight = derived(weight, lambda stored: stored.float() + 1)
    return parts.ops.constant(weight)


class _Decoder(Generic[Tensor]):
    def __init__(self, model: RotaryDecoder, parts: Parts[Tensor], max_model_len: int) -> None:
        self._model, self._ops, spec = model, parts.ops, model.spec
        self._embed, self._unembed = parts.vocabulary(
            "model.embed_tokens.weight", spec.vocab_size, spec.hidden_size, model.tied_embeddings
        )
        # Layers with equal ropes share the tables of the first of them.
        self._table_of = [model.ropes.index(rope) for rope in model.ropes]
        self._tables = {
            first: [parts.ops.constant(table) for table in model.ropes[first].tables(max_model_len)]
            for first in sorted(set(self._table_of))
        }
        self._layers = [_Layer(model, parts, index) for index in range(len(spec.layers))]
        self._norm = _norm(model, parts, "model.norm", spec.hidden_size)

    def __call__(
        self, token_ids: Tensor, positions: Tensor, logit_rows: Tensor, attend: Attend[Tensor]
    ) -> Tensor:
        ops, model = self._ops, self._model
        waves = {
            first: [ops.take_rows(table, positions) for table in tables]
            for first, tables in self._tables.items()
        }
        x, residual = self._embed(token_ids), None
        if model.embedding_scale:
            x = ops.scale(x, model.embedding_scale)
        for index, layer in enumerate(self._layers):
            cos, sin = waves[self._table_of[index]]
            x, residual = layer.attention(x, residual, cos, sin, attend)
            if index == len(self._layers) - 1:
                # The cache is written, so only the rows that give logits matter from here on.
                x, residual = ops.take_rows(x, logit_rows), ops.take_rows(residual, logit_rows)
            x, residual = layer.feed_forward(x, residual)
        assert residual is not None
        x, _ = ops.add_rms_norm(x, residual, self._norm, model.norm_eps)
        logits = self._unembed(x)
        return ops.softcap(logits, model.logit_softcap) if model.logit_softcap else logits


class _Layer(Generic[Tensor]):
    """Each half leaves its output beside the residual, for the next norm to add them."""

    def __init__(self, model: RotaryDecoder, parts: Parts[Tensor], index: int) -> None:
        self._ops, self._eps, self._index = parts.ops, model.norm_eps, index
        spec, hidden = model.spec.layers[index], model.spec.hidden_size
        q_size, kv_size = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        prefix = f"model.layers.{index}"

        def norm(name: str, width: int = hidden) -> Tensor:
            return _norm(model, parts, f"{prefix}.{name}", width)

        def projections(block: str, fused: str, bias: bool, **sizes: int) -> list[Projection]:
            if model.stored_fused:
                name, total = f"{prefix}.{block}.{fused}_proj", sum(sizes.values())
                return parts.projection(name, total, hidden, bias).split(list(sizes.values()))
            return [
                parts.projection(f"{prefix}.{block}.{name}_proj", size, hidden, bias)
                for name, size in sizes.items()
            ]

        def mlp() -> Callable[[Tensor], Tensor]:
            size, span = model.mlp_size, parts.shard.span(model.mlp_size)
            gate, up = projections("mlp", "gate_up", model.mlp_bias, gate=size, up=size)
            gate_up = parts.linear(gate.outputs(span), up.outputs(span))
            whole = parts.projection(f"{prefix}.mlp.down_proj", hidden, size, model.mlp_bias)
            down = parts.summed_linear(whole, span)
            return lambda x: down(parts.ops.gated_activation(gate_up(x), model.activation))

        self._attention_norm = norm("input_layernorm")
        qkv = projections("self_attn", "qkv", model.qkv_bias, q=q_size, k=kv_size, v=kv_size)
        self._qkv = parts.heads(spec, qkv)
        self._head_norms = [
            norm(f"self_attn.{name}_norm", spec.head_size) for name in "qk" if model.head_norms
        ]
        out = parts.projection(f"{prefix}.self_attn.o_proj", hidden, q_size, model.out_bias)
        self._out = parts.summed_linear(out, parts.shard.span(q_size))
        self._output_norms = []
        if model.output_norms:
            self._output_norms = [norm(f"post_{n}_layernorm") for n in ("attention", "feedforward")]
            self._mlp_norm = norm("pre_feedforward_layernorm")
        else:
            self._mlp_norm = norm("post_attention_layernorm")
        if model.experts and index in model.experts.layers:
            self._mlp = model.experts.build(parts, prefix, hidden, model.activation)
        else:
            self._mlp = mlp()

    def attention(
        self, x: Tensor, residual: Tensor | None, cos: Tensor, sin: Tensor, attend: Attend[Tensor]
    ) -> tuple[Tensor, Tensor]:
        ops = self._ops
        if residual is None:
            x, residual = ops.rms_norm(x, self._attention_norm, self._eps), x
        else:
            x, residual = ops.add_rms_norm(x, residual, self._attention_norm, self._eps)
        q, k, v = self._qkv(x)
        if self._head_norms:
            q = ops.rms_norm(q, self._head_norms[0], self._eps)
            k = ops.rms_norm(k, self._head_norms[1], self._eps)
        q, k = ops.rope(q, k, cos, sin)
        return attend(self._index, q, k, v), residual

    def feed_forward(self, attended: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        ops = self._ops
        x = self._out(attended)
        if self._output_norms:
            x = ops.rms_norm(x, self._output_norms[0], self._eps)
        x, residual = ops.add_rms_norm(x, residual, self._mlp_norm, self._eps)
        x = self._mlp(x)
        if self._output_norms:
            x = ops.rms_norm(x, self._output_norms[1], self._eps)
        return x, residual
