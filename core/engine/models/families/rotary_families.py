"""What each of Llama's relatives makes of its configuration."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from engine.contract import Feature, LayerSpec
from engine.models.definition import activation_named, model_spec, not_implemented, refuse
from engine.models.families.experts import Experts
from engine.models.families.rope import Rope
from engine.models.families.rotary_decoder import RotaryDecoder


def llama(config: Any, name: str) -> RotaryDecoder:
    return _decoder(config, name, None, mlp_bias=config.mlp_bias, **_attention_biases(config))


def mistral(config: Any, name: str) -> RotaryDecoder:
    return _decoder(config, name, config.sliding_window, getattr(config, "layer_types", None))


def qwen2(config: Any, name: str) -> RotaryDecoder:
    return _decoder(config, name, config.sliding_window, config.layer_types, qkv_bias=True)


def qwen3(config: Any, name: str) -> RotaryDecoder:
    traits: dict[str, Any] = {"head_norms": True, **_attention_biases(config)}
    return _decoder(config, name, config.sliding_window, config.layer_types, **traits)


def phi3(config: Any, name: str) -> RotaryDecoder:
    return _decoder(config, name, config.sliding_window, partial_rope=True, stored_fused=True)


def gemma3(config: Any, name: str) -> RotaryDecoder:
    if config.model_type == "gemma3":
        whole, config = config, config.text_config
        config.dtype = config.dtype or whole.dtype
        config.final_logit_softcapping = None  # transformers' class for this type applies none.
        config.tie_word_embeddings = whole.tie_word_embeddings
    refuse(config, use_bidirectional_attention=False, attn_logit_softcapping=None)
    model = _decoder(
        config,
        name,
        config.sliding_window,
        config.layer_types,
        hidden_act=config.hidden_activation,
        head_norms=True,
        output_norms=True,
        norms_from_zero=True,
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
        **_attention_biases(config),
    )
    scale = config.query_pre_attn_scalar**-0.5
    layers = tuple(replace(layer, scale=scale) for layer in model.spec.layers)
    return replace(model, spec=replace(model.spec, layers=layers))


def qwen3_moe(config: Any, name: str) -> RotaryDecoder:
    sparse = range(config.num_hidden_layers if config.num_experts else 0)
    step = config.decoder_sparse_step
    experts = Experts(
        count=config.num_experts,
        size=config.moe_intermediate_size,
        top_k=config.num_experts_per_tok,
        renormalize=config.norm_topk_prob,
        layers=tuple(i for i in sparse[step - 1 :: step] if i not in config.mlp_only_layers),
    )
    traits: dict[str, Any] = {"head_norms": True, **_attention_biases(config)}
    return _decoder(config, name, config.sliding_window, experts=experts, **traits)


def mixtral(config: Any, name: str) -> RotaryDecoder:
    experts = Experts(
        count=config.num_local_experts,
        size=config.intermediate_size,
        top_k=config.num_experts_per_tok,
        renormalize=True,
        layers=tuple(range(config.num_hidden_layers)),
        block="block_sparse_moe",
        names=("w1", "w3", "w2"),
    )
    return _decoder(config, name, config.sliding_window, experts=experts)


def _attention_biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "out_bias": config.attention_bias}


def _decoder(
    config: Any,
    name: str,
    window: int | None,
    layer_types: Sequence[str] | None = None,
    *,
    partial_rope: bool = False,
    hidden_act: str | None = None,
    **traits: Any,
) -> RotaryDecoder:
    """Without `layer_types`, every layer has the window. `traits` are the decoder's fields."""
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    windows = {"full_attention": None, "sliding_attention": window}
    kinds = layer_types or ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(kinds) - windows.keys():
        raise not_implemented(f"{min(unknown)!r} among its layer_types")

    def rope(parameters: Mapping[str, Any]) -> Rope:
        share = parameters.get("partial_rotary_factor", 1)
        if share != 1 and not partial_rope:
            raise not_implemented(f"partial_rotary_factor = {share}")
        return Rope(int(head_size * share), parameters, config.max_position_embeddings)

    ropes = {kind: rope(config.rope_parameters.get(kind, config.rope_parameters)) for kind in kinds}
    layer = LayerSpec(
        heads=heads, kv_heads=config.num_key_value_heads, head_size=head_size, scale=head_size**-0.5
    )
    layers = (replace(layer, window=windows[kind]) for kind in kinds)
    return RotaryDecoder(
        spec=model_spec(config, name, layers, *[Feature.EXPERTS] * ("experts" in traits)),
        ropes=tuple(ropes[kind] for kind in kinds),
        mlp_size=config.intermediate_size,
        activation=activation_named(hidden_act or config.hidden_act),
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        **traits,
    )
