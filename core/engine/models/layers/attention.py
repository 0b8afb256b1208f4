"""Grouped-query attention."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import reduce
from typing import Literal, TypeVar

from engine.contract import Feature, LayerSpec
from engine.models.checkpoints.weights import concatenated, cut, filled, rows_at
from engine.models.layers.layer import Cache, ForwardContext, Layer, Run
from engine.models.layers.norm import Norm, rms_norm
from engine.models.layers.parts import Parts, Projection
from engine.models.layers.rope import Rope
from engine.models.sharding import Shard

Tensor = TypeVar("Tensor")


@dataclass(frozen=True, kw_only=True)
class Attention(Layer):
    name: str
    spec: LayerSpec
    """Of all ranks together."""
    rope: Rope | None
    qkv_bias: bool = False
    out_bias: bool = False
    out_name: str = "o_proj"
    stored_fused: bool = False
    """The checkpoint has `qkv_proj`."""
    qk_norms: tuple[Norm, ...] = ()
    """Of queries and of keys, head by head."""
    norms_across_heads: bool = False
    """Those norms take all the heads of a token at once."""
    value_norm: Norm | None = None
    values_from: Literal["v_proj", "k_proj"] = "v_proj"
    gated: bool = False
    """Each head of `q_proj` is followed by a gate, whose sigmoid multiplies the head's result."""
    saves_keys_and_values: bool = False
    keys_and_values_of: str | None = None
    """The name of a layer that saves them. This one then has only queries of its own."""

    def requires(self, features: Set[Feature]) -> set[Feature]:
        needs = {Feature.PRIMITIVES: self.gated, Feature.ATTENTION_SINKS: self.spec.sinks}
        return {feature for feature, needed in needs.items() if needed}

    def caches(self, shard: Shard, features: Set[Feature]) -> list[Cache]:
        return [shard.layer(self.spec)]

    def build(self, parts: Parts[Tensor]) -> Run[Tensor]:
        heads, rotate = self._heads(parts), self._rotation(parts)
        attend, size = self._attend(parts), self.spec.heads * self.spec.head_size
        whole = parts.projection(f"{self.name}.{self.out_name}", parts.width, size, self.out_bias)
        out = parts.summed_linear(whole, parts.shard.span(size))
        value_norm = self.value_norm.build(parts, self.spec.head_size) if self.value_norm else None
        primitives, own_size = parts.primitives if self.gated else None, size // parts.shard.ranks

        def run(x: Tensor, step: ForwardContext[Tensor]) -> Tensor:
            q, *rest = heads(x)
            if self.keys_and_values_of:
                k, v = (step.saved[f"{self.keys_and_values_of}.{name}"] for name in "kv")
                q, _ = rotate(q, k, step)
            else:
                q, k = rotate(q, rest[0], step)
                v = rest[1] if value_norm is None else value_norm(rest[1])
            if self.saves_keys_and_values:
                step.saved[f"{self.name}.k"], step.saved[f"{self.name}.v"] = k, v
            attended = attend(q, k, v, step)
            if primitives is not None:
                gate = primitives.unary(primitives.reshape(rest[-1], [own_size]), "sigmoid")
                attended = primitives.binary(attended, gate, "multiply")
            return out(step.wanted_rows(attended))

        return run

    @property
    def _channels(self) -> Sequence[int]:
        """Queries and keys are loaded in the order that `Ops.rope` pairs. No score changes."""
        return self.rope.channel_order if self.rope else range(self.spec.head_size)

    def _projections(self, parts: Parts[Tensor]) -> list[Projection]:
        """Queries, then keys and values unless they are another layer's, then any gates."""
        size, channels = self.spec.head_size, self._channels
        q_size, kv_size = self.spec.heads * size, self.spec.kv_heads * size

        def stored(name: str, outputs: int) -> Projection:
            return parts.projection(f"{self.name}.{name}", outputs, parts.width, self.qkv_bias)

        if self.stored_fused:
            q, *kv = stored("qkv_proj", q_size + 2 * kv_size).split([q_size, kv_size, kv_size])
        else:
            q = stored("q_proj", 2 * q_size if self.gated else q_size)
            names = () if self.keys_and_values_of else ("k_proj", self.values_from)
            kv = [stored(name, kv_size) for name in names]
        if kv:
            kv[0] = kv[0].within_heads(size, channels)
        if self.gated:
            gates = q.within_heads(2 * size, range(size, 2 * size))
            return [q.within_heads(2 * size, channels), *kv, gates]
        return [q.within_heads(size, channels), *kv]

    def _heads(self, parts: Parts[Tensor]) -> Callable[[Tensor], Sequence[Tensor]]:
        """This rank's heads of each projection, with queries and keys normalised."""
        projections, size = self._projections(parts), self.spec.head_size
        if self.norms_across_heads:
            q, k = (
                _normed_across_heads(parts, projection, norm, size)
                for projection, norm in zip(projections, self.qk_norms, strict=False)
            )
            others = parts.heads(self.spec, projections[2:])
            return lambda x: [q(x), k(x), *others(x)]
        heads = parts.heads(self.spec, projections)
        norms = [
            rms_norm(parts, rows_at(norm.weight(parts, size), self._channels), norm.eps)
            for norm in self.qk_norms
        ]
        return lambda x: [
            norms[index](item) if index < len(norms) else item
            for index, item in enumerate(heads(x))
        ]

    def _rotation(
        self, parts: Parts[Tensor]
    ) -> Callable[[Tensor, Tensor, ForwardContext[Tensor]], tuple[Tensor, Tensor]]:
        if self.rope is None:
            return lambda q, k, step: (q, k)
        ops = parts.ops
        of_keys = parts.ropes.index(self.rope)
        of_queries = parts.ropes.index(self.rope.for_queries(parts.max_model_len))
        if of_queries == of_keys:
            return lambda q, k, step: ops.rope(q, k, *step.cos_sin[of_keys])
        return lambda q, k, step: (
            ops.rope(q, k, *step.cos_sin[of_queries])[0],
            ops.rope(k, k, *step.cos_sin[of_keys])[0],
        )

    def _attend(
        self, parts: Parts[Tensor]
    ) -> Callable[[Tensor, Tensor, Tensor, ForwardContext[Tensor]], Tensor]:
        index, heads = next(parts.attention_indices), self.spec.heads
        if not self.spec.sinks:
            return lambda q, k, v, step: step.inputs.attend(index, q, k, v)
        stored = parts.take(f"{self.name}.sinks", heads)
        sinks = parts.ops.constant(cut(stored, parts.shard.span(heads)))

        def attend(q: Tensor, k: Tensor, v: Tensor, step: ForwardContext[Tensor]) -> Tensor:
            assert step.inputs.attend_with_sinks is not None
            return step.inputs.attend_with_sinks(index, q, k, v, sinks)

        return attend


def _normed_across_heads(
    parts: Parts[Tensor], whole: Projection, norm: Norm, head_size: int
) -> Callable[[Tensor], Tensor]:
    """The norm needs every rank's heads. Heads that are repeated, all alike, keep their mean."""
    width, (rank, ranks) = whole.weight.shape[0], (parts.shard.rank, parts.shard.ranks)
    spans = [Shard(each, ranks).head_span(width // head_size, head_size) for each in range(ranks)]
    linear, stored = parts.linear(whole.outputs(spans[rank])), norm.weight(parts, width)
    # Zeros and a sum pick out this rank's heads: an offset would give each rank its own graph.
    weights = [filled("zeros", 0, len(span)) for span in spans]
    weights[rank] = cut(stored, spans[rank])
    normed = rms_norm(parts, concatenated(weights), norm.eps)
    counts, gathered_width = [len(span) // head_size for span in spans], sum(map(len, spans))

    def own_heads(x: Tensor) -> Tensor:
        gathered = normed(parts.gathered(linear(x), gathered_width))
        return reduce(parts.ops.add, parts.ops.split_heads(gathered, counts, head_size))

    return own_heads
