"""Grouped-query attention."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import reduce
from typing import Literal, TypeVar

from engine.contract import Feature, LayerSpec
from engine.models.checkpoints.weights import concatenated, filled, selected, sliced
from engine.models.layers.builder import Builder, Projection
from engine.models.layers.layer import Cache, ForwardContext, Layer, LayerFn
from engine.models.layers.norm import RmsNorm, rms_norm
from engine.models.layers.rope import Rope
from engine.models.sharding import Shard

Tensor = TypeVar("Tensor")


@dataclass(frozen=True, kw_only=True)
class Attention(Layer):
    name: str
    spec: LayerSpec
    """Before sharding."""
    rope: Rope | None
    qkv_bias: bool = False
    out_bias: bool = False
    out_name: str = "o_proj"
    fused_qkv: bool = False
    """The checkpoint has `qkv_proj`."""
    qk_norms: tuple[RmsNorm, ...] = ()
    """QK norm: the norms of queries and of keys, applied to each head."""
    norms_across_heads: bool = False
    """The QK norms cover all heads of a token at once, as in OLMo 3."""
    value_norm: RmsNorm | None = None
    values_from: Literal["v_proj", "k_proj"] = "v_proj"
    output_gate: bool = False
    """Each head of `q_proj` is followed by a gate, whose sigmoid multiplies the head's result."""
    shares_kv: bool = False
    kv_shared_from: str | None = None
    """KV sharing: the name of the layer whose keys and values this one reuses."""

    def requires(self, features: Set[Feature]) -> set[Feature]:
        needs = {Feature.PRIMITIVES: self.output_gate, Feature.ATTENTION_SINKS: self.spec.sinks}
        return {feature for feature, needed in needs.items() if needed}

    def caches(self, shard: Shard, features: Set[Feature]) -> list[Cache]:
        return [shard.layer(self.spec)]

    def build(self, builder: Builder[Tensor]) -> LayerFn[Tensor]:
        heads, rotate = self._heads(builder), self._rotation(builder)
        attend, size = self._attend(builder), self.spec.heads * self.spec.head_size
        full = builder.projection(
            f"{self.name}.{self.out_name}", builder.hidden_size, size, self.out_bias
        )
        out = builder.row_parallel_linear(full, builder.shard.span(size))
        value_norm = (
            self.value_norm.build(builder, self.spec.head_size) if self.value_norm else None
        )
        primitives, own_size = (
            builder.primitives if self.output_gate else None,
            size // builder.shard.ranks,
        )

        def run(x: Tensor, context: ForwardContext[Tensor]) -> Tensor:
            q, *rest = heads(x)
            if self.kv_shared_from:
                k, v = (context.saved[f"{self.kv_shared_from}.{name}"] for name in "kv")
                q, _ = rotate(q, k, context)
            else:
                q, k = rotate(q, rest[0], context)
                v = rest[1] if value_norm is None else value_norm(rest[1])
            if self.shares_kv:
                context.saved[f"{self.name}.k"], context.saved[f"{self.name}.v"] = k, v
            attended = attend(q, k, v, context)
            if primitives is not None:
                gate = primitives.unary(primitives.reshape(rest[-1], [own_size]), "sigmoid")
                attended = primitives.binary(attended, gate, "multiply")
            return out(context.needed_rows(attended))

        return run

    @property
    def _channels(self) -> Sequence[int]:
        """The order in which Q and K channels are loaded, so that `Ops.rope` pairs the right ones.

        Permuting both alike changes no attention score.
        """
        return self.rope.channel_order if self.rope else range(self.spec.head_size)

    def _projections(self, builder: Builder[Tensor]) -> list[Projection]:
        """Q, then K and V unless they are shared, then any output gate."""
        size, channels = self.spec.head_size, self._channels
        q_size, kv_size = self.spec.heads * size, self.spec.kv_heads * size

        def stored(name: str, outputs: int) -> Projection:
            return builder.projection(
                f"{self.name}.{name}", outputs, builder.hidden_size, self.qkv_bias
            )

        if self.fused_qkv:
            q, *kv = stored("qkv_proj", q_size + 2 * kv_size).split([q_size, kv_size, kv_size])
        else:
            q = stored("q_proj", 2 * q_size if self.output_gate else q_size)
            names = () if self.kv_shared_from else ("k_proj", self.values_from)
            kv = [stored(name, kv_size) for name in names]
        if kv:
            kv[0] = kv[0].select_head_channels(size, channels)
        if self.output_gate:
            gates = q.select_head_channels(2 * size, range(size, 2 * size))
            return [q.select_head_channels(2 * size, channels), *kv, gates]
        return [q.select_head_channels(size, channels), *kv]

    def _heads(self, builder: Builder[Tensor]) -> Callable[[Tensor], Sequence[Tensor]]:
        """This rank's heads of each projection, after any QK norm."""
        projections, size = self._projections(builder), self.spec.head_size
        if self.norms_across_heads:
            q, k = (
                _normed_across_heads(builder, projection, norm, size)
                for projection, norm in zip(projections, self.qk_norms, strict=False)
            )
            others = builder.qkv_linear(self.spec, projections[2:])
            return lambda x: [q(x), k(x), *others(x)]
        heads = builder.qkv_linear(self.spec, projections)
        norms = [
            rms_norm(builder, selected(norm.weight(builder, size), self._channels), norm.eps)
            for norm in self.qk_norms
        ]
        return lambda x: [
            norms[index](item) if index < len(norms) else item
            for index, item in enumerate(heads(x))
        ]

    def _rotation(
        self, builder: Builder[Tensor]
    ) -> Callable[[Tensor, Tensor, ForwardContext[Tensor]], tuple[Tensor, Tensor]]:
        if self.rope is None:
            return lambda q, k, context: (q, k)
        ops = builder.ops
        of_keys = builder.ropes.index(self.rope)
        of_queries = builder.ropes.index(self.rope.for_queries(builder.max_model_len))
        if of_queries == of_keys:
            return lambda q, k, context: ops.rope(q, k, *context.cos_sin[of_keys])
        return lambda q, k, context: (
            ops.rope(q, k, *context.cos_sin[of_queries])[0],
            ops.rope(k, k, *context.cos_sin[of_keys])[0],
        )

    def _attend(
        self, builder: Builder[Tensor]
    ) -> Callable[[Tensor, Tensor, Tensor, ForwardContext[Tensor]], Tensor]:
        index, heads = next(builder.attention_indices), self.spec.heads
        if not self.spec.sinks:
            return lambda q, k, v, context: context.inputs.attend(index, q, k, v)
        stored = builder.take(f"{self.name}.sinks", heads)
        sinks = builder.ops.constant(sliced(stored, builder.shard.span(heads)))

        def attend(q: Tensor, k: Tensor, v: Tensor, context: ForwardContext[Tensor]) -> Tensor:
            assert context.inputs.attend_with_sinks is not None
            return context.inputs.attend_with_sinks(index, q, k, v, sinks)

        return attend


def _normed_across_heads(
    builder: Builder[Tensor], full: Projection, norm: RmsNorm, head_size: int
) -> Callable[[Tensor], Tensor]:
    """All-gathers the heads for the norm. Replicated KV heads do not change its mean."""
    width, (rank, ranks) = full.weight.shape[0], (builder.shard.rank, builder.shard.ranks)
    spans = [Shard(each, ranks).head_span(width // head_size, head_size) for each in range(ranks)]
    linear, stored = builder.linear(full.slice_outputs(spans[rank])), norm.weight(builder, width)
    # A masked sum selects this rank's heads: an offset would give each rank its own graph.
    weights = [filled("zeros", 0, len(span)) for span in spans]
    weights[rank] = sliced(stored, spans[rank])
    normed = rms_norm(builder, concatenated(weights), norm.eps)
    counts, gathered_width = [len(span) // head_size for span in spans], sum(map(len, spans))

    def own_heads(x: Tensor) -> Tensor:
        gathered = normed(builder.all_gather(linear(x), gathered_width))
        return reduce(builder.ops.add, builder.ops.split_heads(gathered, counts, head_size))

    return own_heads
