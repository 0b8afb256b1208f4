"""Builds layers from the config keys that most families share."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from engine.contract import Feature, LayerSpec
from engine.models.definition import activation_named, model_spec, not_implemented
from engine.models.layers.attention import Attention
from engine.models.layers.decoder import Block, Decoder, with_blocks
from engine.models.layers.latent_attention import LatentAttention
from engine.models.layers.layer import Layer
from engine.models.layers.mlp import Gated, Mlp
from engine.models.layers.norm import RmsNorm
from engine.models.layers.rope import Rope
from engine.models.sharding import Shard

_WINDOWED = ("full_attention", "sliding_attention")


def layer_names(config: Any) -> list[str]:
    return [f"model.layers.{index}" for index in range(config.num_hidden_layers)]


def typed_layers(config: Any, known: Sequence[str] = _WINDOWED) -> list[tuple[str, str]]:
    """Each layer's name and type. Without `layer_types`, every layer has the window, if any."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(kinds) - set(known):
        raise not_implemented(f"{min(unknown)!r} among its layer_types")
    return list(zip(layer_names(config), kinds, strict=False))


def head_size(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def rope(
    config: Any, kind: str = "full_attention", *, partial: bool = False, interleaved: bool = False
) -> Rope:
    """`partial` says whether the family can rotate only a part of each head."""
    parameters = config.rope_parameters.get(kind, config.rope_parameters)
    if (share := parameters.get("partial_rotary_factor", 1)) != 1 and not partial:
        raise not_implemented(f"partial_rotary_factor = {share}")
    return Rope(head_size(config), parameters, config.max_position_embeddings, interleaved)


def attention(
    config: Any,
    layer: str,
    kind: str = "full_attention",
    scale: float | None = None,
    **settings: Any,
) -> Attention:
    """`settings` are fields of `Attention`. By default it is Llama's."""
    size = head_size(config)
    spec = LayerSpec(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=size,
        scale=size**-0.5 if scale is None else float(scale),
        window=config.sliding_window if kind == "sliding_attention" else None,
    )
    if "rope" not in settings:
        settings["rope"] = rope(config, kind)
    return replace(Attention(name=f"{layer}.self_attn", spec=spec, rope=None), **settings)


def biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "out_bias": config.attention_bias}


def qk_norms(config: Any, layer: str, zero_centered: bool = False) -> tuple[RmsNorm, ...]:
    return tuple(
        RmsNorm(f"{layer}.self_attn.{x}_norm", config.rms_norm_eps, zero_centered) for x in "qk"
    )


def gated(config: Any) -> Gated:
    return Gated(activation_named(config.hidden_act))


def mlp(config: Any, layer: str, **settings: Any) -> Mlp:
    """`settings` are fields of `Mlp`."""
    size = config.intermediate_size
    return Mlp(name=f"{layer}.mlp", size=size, activation=gated(config), **settings)


def pre_norm(
    config: Any, layer: str, mixer: Layer, feed_forward: Layer, zero_centered: bool = False
) -> list[Block]:
    """The two blocks of a layer as in Llama, each with a norm before it."""
    return [
        Block(RmsNorm(f"{layer}.input_layernorm", config.rms_norm_eps, zero_centered), mixer),
        Block(
            RmsNorm(f"{layer}.post_attention_layernorm", config.rms_norm_eps, zero_centered),
            feed_forward,
        ),
    ]


def decoder(config: Any, architecture: str, blocks: Iterable[Block], **settings: Any) -> Decoder:
    """`settings` are fields of `Decoder`."""
    stack, best = tuple(blocks), frozenset(Feature)
    layers = [block.layer for block in stack]
    caches = [cache for layer in layers for cache in layer.caches(Shard(), best)]
    spec = model_spec(config, architecture, (c for c in caches if isinstance(c, LayerSpec)))
    ropes = [x.rope for x in layers if isinstance(x, Attention | LatentAttention) and x.rope]
    switches = {item.long_factor_after for item in ropes}
    if len(switches) > 1:
        raise not_implemented("longrope in only some of its layers")
    if "final_norm" not in settings:
        settings["final_norm"] = RmsNorm("model.norm", config.rms_norm_eps)
    return Decoder(
        spec=with_blocks(spec, stack, Shard(), best),
        blocks=stack,
        max_positions=max([config.max_position_embeddings, *(r.max_positions for r in ropes)]),
        long_rope_after=next(iter(switches), None),
        tied_embeddings=getattr(config, "tie_word_embeddings", False),
        **settings,
    )
