"""Multi-head latent attention (MLA): all heads' keys and values come from one small vector."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import TypeVar, cast

from engine.contract import Feature, LatentOps, LayerSpec
from engine.models.checkpoints.weights import reshaped, transposed
from engine.models.layers.layer import Cache, ForwardContext, Layer, Run
from engine.models.layers.norm import Norm
from engine.models.layers.parts import Parts, Projection
from engine.models.layers.rope import Rope
from engine.models.sharding import Shard

Tensor = TypeVar("Tensor")
_Attend = Callable[[Tensor, Tensor, Tensor, Tensor, ForwardContext[Tensor]], Tensor]
"""Takes the plain and the rotated part of the queries, the latent, and the one rotated key."""

# Of the two inner norms, whatever `rms_norm_eps` is.
_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Layer):
    name: str
    heads: int
    query_rank: int | None
    latent_size: int
    plain_size: int
    """The channels of a head's query and key that are not rotated."""
    value_size: int
    rope: Rope
    scale: float
    bias: bool

    def requires(self, features: Set[Feature]) -> set[Feature]:
        return {Feature.PRIMITIVES, *{Feature.LATENT_ATTENTION} & features}

    def caches(self, shard: Shard, features: Set[Feature]) -> list[Cache]:
        latent = Feature.LATENT_ATTENTION in features
        whole = LayerSpec(
            heads=self.heads,
            kv_heads=1 if latent else self.heads,
            head_size=(self.latent_size if latent else self.plain_size) + self.rope.width,
            scale=self.scale,
            latent_size=self.latent_size if latent else None,
        )
        return [shard.layer(whole)]

    def build(self, parts: Parts[Tensor]) -> Run[Tensor]:
        ops, primitives, name = parts.ops, parts.primitives, self.name
        latent, rotary, table = self.latent_size, self.rope.width, parts.ropes.index(self.rope)
        queries = self._queries(parts)
        stored = parts.projection(
            f"{name}.kv_a_proj_with_mqa", latent + rotary, parts.width, self.bias
        )
        compress = parts.linear(stored.within_heads(latent + rotary, self._rope_last(latent)))
        norm = Norm(f"{name}.kv_a_layernorm", _EPS).build(parts, latent)
        form = self._compressed if Feature.LATENT_ATTENTION in parts.features else self._expanded
        attend = form(parts, next(parts.attention_indices), *self._keys_and_values(parts))
        size = self.heads * self.value_size
        whole = parts.projection(f"{name}.o_proj", parts.width, size, self.bias)
        out = parts.summed_linear(whole, parts.shard.span(size))

        def run(x: Tensor, step: ForwardContext[Tensor]) -> Tensor:
            q, compressed = queries(x), compress(x)
            q_rotated, k_rotated = ops.rope(
                primitives.narrow(q, self.plain_size, rotary),
                primitives.reshape(primitives.narrow(compressed, latent, rotary), [1, rotary]),
                *step.cos_sin[table],
            )
            q_plain = primitives.narrow(q, 0, self.plain_size)
            normed = norm(primitives.narrow(compressed, 0, latent))
            return out(step.wanted_rows(attend(q_plain, q_rotated, normed, k_rotated, step)))

        return run

    def _rope_last(self, plain: int) -> list[int]:
        return [*range(plain), *(plain + channel for channel in self.rope.channel_order)]

    def _queries(self, parts: Parts[Tensor]) -> Callable[[Tensor], Tensor]:
        size, rank, name = self.plain_size + self.rope.width, self.query_rank, self.name
        stored = parts.projection(
            f"{name}.q_b_proj" if rank else f"{name}.q_proj", self.heads * size, rank or parts.width
        )
        own = stored.outputs(parts.shard.span(self.heads * size))
        linear = parts.linear(own.within_heads(size, self._rope_last(self.plain_size)))
        primitives, shape = parts.primitives, [self.heads // parts.shard.ranks, size]
        if not rank:
            return lambda x: primitives.reshape(linear(x), shape)
        compress = parts.linear(parts.projection(f"{name}.q_a_proj", rank, parts.width, self.bias))
        norm = Norm(f"{name}.q_a_layernorm", _EPS).build(parts, rank)
        return lambda x: primitives.reshape(linear(norm(compress(x))), shape)

    def _keys_and_values(self, parts: Parts[Tensor]) -> tuple[Projection, Projection]:
        plain, size = self.plain_size, self.plain_size + self.value_size
        stored = parts.projection(f"{self.name}.kv_b_proj", self.heads * size, self.latent_size)
        own = stored.outputs(parts.shard.span(self.heads * size))
        return own.within_heads(size, range(plain)), own.within_heads(size, range(plain, size))

    def _compressed(
        self, parts: Parts[Tensor], index: int, keys: Projection, values: Projection
    ) -> _Attend[Tensor]:
        """The cache holds the latent. Queries are taken into its space, and results out of it."""
        ops, primitives = cast("LatentOps[Tensor]", parts.ops), parts.primitives
        heads, size = self.heads // parts.shard.ranks, self.latent_size
        into = ops.head_matrices(transposed(reshaped(keys.weight, heads, self.plain_size, size)))
        out_of = ops.head_matrices(reshaped(values.weight, heads, self.value_size, size))

        def attend(
            q: Tensor,
            q_rotated: Tensor,
            latent: Tensor,
            k_rotated: Tensor,
            step: ForwardContext[Tensor],
        ) -> Tensor:
            q = primitives.concat([ops.head_linear(q, into), q_rotated])
            v = primitives.reshape(latent, [1, size])
            attended = step.inputs.attend(index, q, primitives.concat([v, k_rotated]), v)
            result = ops.head_linear(primitives.reshape(attended, [heads, size]), out_of)
            return primitives.reshape(result, [heads * self.value_size])

        return attend

    def _expanded(
        self, parts: Parts[Tensor], index: int, keys: Projection, values: Projection
    ) -> _Attend[Tensor]:
        """As ordinary attention, with the values padded to the size of the keys."""
        primitives, heads = parts.primitives, self.heads // parts.shard.ranks
        plain, rotary, value = self.plain_size, self.rope.width, self.value_size
        to_keys, to_values = parts.linear(keys), parts.linear(values)

        def attend(
            q: Tensor,
            q_rotated: Tensor,
            latent: Tensor,
            k_rotated: Tensor,
            step: ForwardContext[Tensor],
        ) -> Tensor:
            repeated = primitives.reshape(primitives.concat([k_rotated] * heads), [heads, rotary])
            k = primitives.concat([primitives.reshape(to_keys(latent), [heads, plain]), repeated])
            q = primitives.concat([q, q_rotated])
            v = primitives.reshape(to_values(latent), [heads, value])
            if value == plain + rotary:
                return step.inputs.attend(index, q, k, v)
            zeros = parts.ops.scale(primitives.narrow(k, 0, plain + rotary - value), 0.0)
            attended = step.inputs.attend(index, q, k, primitives.concat([v, zeros]))
            by_head = primitives.reshape(attended, [heads, plain + rotary])
            return primitives.reshape(primitives.narrow(by_head, 0, value), [heads * value])

        return attend
