"""Multi-head latent attention (MLA): all heads' keys and values come from one small vector."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import TypeVar, cast

from engine.contract import Feature, LatentOps, LayerSpec
from engine.models.checkpoints.weights import reshaped, transposed
from engine.models.layers.builder import Builder, Projection
from engine.models.layers.layer import Cache, ForwardContext, Layer, LayerFn
from engine.models.layers.norm import RmsNorm
from engine.models.layers.rope import Rope
from engine.models.sharding import Shard

Tensor = TypeVar("Tensor")
_Attend = Callable[[Tensor, Tensor, Tensor, Tensor, ForwardContext[Tensor]], Tensor]
"""Takes q_nope, q_rope, the compressed KV latent, and the k_rope that all heads share."""

# transformers uses this for the two inner norms, whatever `rms_norm_eps` is.
_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Layer):
    name: str
    heads: int
    q_lora_rank: int | None
    latent_size: int
    nope_size: int
    """`qk_nope_head_dim`: the channels of a head's query and key that are not rotated."""
    value_size: int
    rope: Rope
    scale: float
    bias: bool

    def requires(self, features: Set[Feature]) -> set[Feature]:
        return {Feature.PRIMITIVES} | ({Feature.LATENT_ATTENTION} & set(features))

    def caches(self, shard: Shard, features: Set[Feature]) -> list[Cache]:
        latent = Feature.LATENT_ATTENTION in features
        full = LayerSpec(
            heads=self.heads,
            kv_heads=1 if latent else self.heads,
            head_size=(self.latent_size if latent else self.nope_size) + self.rope.rotary_dim,
            scale=self.scale,
            latent_size=self.latent_size if latent else None,
        )
        return [shard.layer(full)]

    def build(self, builder: Builder[Tensor]) -> LayerFn[Tensor]:
        ops, primitives, name = builder.ops, builder.primitives, self.name
        latent, rotary, table = (
            self.latent_size,
            self.rope.rotary_dim,
            builder.ropes.index(self.rope),
        )
        queries = self._queries(builder)
        stored = builder.projection(
            f"{name}.kv_a_proj_with_mqa", latent + rotary, builder.hidden_size, self.bias
        )
        compress = builder.linear(
            stored.select_head_channels(latent + rotary, self._rope_last(latent))
        )
        norm = RmsNorm(f"{name}.kv_a_layernorm", _EPS).build(builder, latent)
        build_attend = (
            self._absorbed if Feature.LATENT_ATTENTION in builder.features else self._decompressed
        )
        attend = build_attend(
            builder, next(builder.attention_indices), *self._keys_and_values(builder)
        )
        size = self.heads * self.value_size
        full = builder.projection(f"{name}.o_proj", builder.hidden_size, size, self.bias)
        out = builder.row_parallel_linear(full, builder.shard.span(size))

        def run(x: Tensor, context: ForwardContext[Tensor]) -> Tensor:
            q, compressed = queries(x), compress(x)
            q_rope, k_rope = ops.rope(
                primitives.narrow(q, self.nope_size, rotary),
                primitives.reshape(primitives.narrow(compressed, latent, rotary), [1, rotary]),
                *context.cos_sin[table],
            )
            q_nope = primitives.narrow(q, 0, self.nope_size)
            normed = norm(primitives.narrow(compressed, 0, latent))
            return out(context.needed_rows(attend(q_nope, q_rope, normed, k_rope, context)))

        return run

    def _rope_last(self, nope: int) -> list[int]:
        return [*range(nope), *(nope + channel for channel in self.rope.channel_order)]

    def _queries(self, builder: Builder[Tensor]) -> Callable[[Tensor], Tensor]:
        size, rank, name = self.nope_size + self.rope.rotary_dim, self.q_lora_rank, self.name
        stored = builder.projection(
            f"{name}.q_b_proj" if rank else f"{name}.q_proj",
            self.heads * size,
            rank or builder.hidden_size,
        )
        own = stored.slice_outputs(builder.shard.span(self.heads * size))
        linear = builder.linear(own.select_head_channels(size, self._rope_last(self.nope_size)))
        primitives, shape = builder.primitives, [self.heads // builder.shard.ranks, size]
        if not rank:
            return lambda x: primitives.reshape(linear(x), shape)
        compress = builder.linear(
            builder.projection(f"{name}.q_a_proj", rank, builder.hidden_size, self.bias)
        )
        norm = RmsNorm(f"{name}.q_a_layernorm", _EPS).build(builder, rank)
        return lambda x: primitives.reshape(linear(norm(compress(x))), shape)

    def _keys_and_values(self, builder: Builder[Tensor]) -> tuple[Projection, Projection]:
        nope, size = self.nope_size, self.nope_size + self.value_size
        stored = builder.projection(f"{self.name}.kv_b_proj", self.heads * size, self.latent_size)
        own = stored.slice_outputs(builder.shard.span(self.heads * size))
        return own.select_head_channels(size, range(nope)), own.select_head_channels(
            size, range(nope, size)
        )

    def _absorbed(
        self, builder: Builder[Tensor], index: int, keys: Projection, values: Projection
    ) -> _Attend[Tensor]:
        """Caches only the latent: `kv_b_proj` is absorbed into the queries and the output."""
        ops, primitives = cast("LatentOps[Tensor]", builder.ops), builder.primitives
        heads, size = self.heads // builder.shard.ranks, self.latent_size
        w_uk = ops.head_matrices(transposed(reshaped(keys.weight, heads, self.nope_size, size)))
        w_uv = ops.head_matrices(reshaped(values.weight, heads, self.value_size, size))

        def attend(
            q: Tensor,
            q_rope: Tensor,
            latent: Tensor,
            k_rope: Tensor,
            context: ForwardContext[Tensor],
        ) -> Tensor:
            q = primitives.concat([ops.head_linear(q, w_uk), q_rope])
            v = primitives.reshape(latent, [1, size])
            attended = context.inputs.attend(index, q, primitives.concat([v, k_rope]), v)
            result = ops.head_linear(primitives.reshape(attended, [heads, size]), w_uv)
            return primitives.reshape(result, [heads * self.value_size])

        return attend

    def _decompressed(
        self, builder: Builder[Tensor], index: int, keys: Projection, values: Projection
    ) -> _Attend[Tensor]:
        """Caches every head as ordinary attention does, with values padded to the keys' size."""
        primitives, heads = builder.primitives, self.heads // builder.shard.ranks
        nope, rotary, value = self.nope_size, self.rope.rotary_dim, self.value_size
        to_keys, to_values = builder.linear(keys), builder.linear(values)

        def attend(
            q: Tensor,
            q_rope: Tensor,
            latent: Tensor,
            k_rope: Tensor,
            context: ForwardContext[Tensor],
        ) -> Tensor:
            repeated = primitives.reshape(primitives.concat([k_rope] * heads), [heads, rotary])
            k = primitives.concat([primitives.reshape(to_keys(latent), [heads, nope]), repeated])
            q = primitives.concat([q, q_rope])
            v = primitives.reshape(to_values(latent), [heads, value])
            if value == nope + rotary:
                return context.inputs.attend(index, q, k, v)
            zeros = builder.ops.scale(primitives.narrow(k, 0, nope + rotary - value), 0.0)
            attended = context.inputs.attend(index, q, k, primitives.concat([v, zeros]))
            by_head = primitives.reshape(attended, [heads, nope + rotary])
            return primitives.reshape(primitives.narrow(by_head, 0, value), [heads * value])

        return attend
