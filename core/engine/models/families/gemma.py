"""Gemma 3 and Gemma 4, which have a norm before and after attention and the MLP."""

from dataclasses import replace
from typing import Any

from engine.models.definition import activation_named, not_implemented, require_settings
from engine.models.families import common
from engine.models.families.gemma_layers import (
    ParallelMlpAndExperts,
    PerLayerEmbedding,
    PerLayerInput,
)
from engine.models.layers.attention import Attention
from engine.models.layers.decoder import Block, Decoder
from engine.models.layers.experts import Experts
from engine.models.layers.layer import Layer
from engine.models.layers.mlp import Gated, Mlp
from engine.models.layers.norm import RmsNorm
from engine.models.layers.router import Router

_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


def gemma3(config: Any, name: str) -> Decoder:
    require_settings(config, use_bidirectional_attention=False, attn_logit_softcapping=None)
    scale, blocks = config.query_pre_attn_scalar**-0.5, []
    for layer, kind in common.typed_layers(config):
        qk_norms = common.qk_norms(config, layer, zero_centered=True)
        attention = common.attention(
            config, layer, kind, scale, qk_norms=qk_norms, **common.biases(config)
        )
        norms = [RmsNorm(f"{layer}.{x}_layernorm", config.rms_norm_eps, True) for x in _NORMS]
        mlp = _mlp(config, layer, config.intermediate_size)
        blocks += [Block(norms[0], attention, norms[1]), Block(norms[2], mlp, norms[3])]
    # transformers' class for the multimodal model applies no cap.
    capped = name != "Gemma3ForConditionalGeneration"
    return common.decoder(
        config,
        name,
        blocks,
        final_norm=RmsNorm("model.norm", config.rms_norm_eps, zero_centered=True),
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping if capped else None,
    )


def gemma4(config: Any, name: str) -> Decoder:
    require_settings(config, use_bidirectional_attention="vision")
    if varying := (config.per_layer_attributes or set()) - {"head_dim", "num_key_value_heads"}:
        raise not_implemented(f"{min(varying)} in its per_layer_config")
    embedding, blocks, unused = _per_layer_embedding(config), [], []
    for index, (layer, _) in enumerate(common.typed_layers(config)):
        attention, size = _attention(config, index), config.intermediate_size
        if attention.kv_shared_from:
            size *= 2 if config.use_double_wide_mlp else 1
            unused += [f"layers.{index}.self_attn.{x}_" for x in "kv"]
        norms = [RmsNorm(f"{layer}.{x}_layernorm", config.rms_norm_eps) for x in _NORMS]
        blocks.append(Block(norms[0], attention, norms[1]))
        if getattr(config, "enable_moe_block", False):
            blocks.append(Block(None, _mixture(config, layer, size), norms[3]))
        else:
            blocks.append(Block(norms[2], _mlp(config, layer, size), norms[3]))
        if embedding:
            own = PerLayerInput(
                name=layer, index=index, size=embedding.size, activation=_gated(config).kind
            )
            norm = RmsNorm(f"{layer}.post_per_layer_input_norm", config.rms_norm_eps)
            blocks.append(Block(None, own, norm))
        blocks[-1] = replace(blocks[-1], output_scalar=f"{layer}.layer_scalar")
    return common.decoder(
        config,
        name,
        blocks,
        embedding_scale=config.hidden_size**0.5,
        after_embedding=embedding,
        logit_softcap=config.final_logit_softcapping,
        unused=tuple(unused),
    )


def _gated(config: Any) -> Gated:
    return Gated(activation_named(config.hidden_activation))


def _mlp(config: Any, layer: str, size: int) -> Mlp:
    return Mlp(name=f"{layer}.mlp", size=size, activation=_gated(config))


def _attention(config: Any, index: int) -> Attention:
    layers, modes = common.typed_layers(config), config.kv_sharing_modes
    (layer, kind), own = layers[index], config.per_layer_config[index]
    attention = common.attention(
        own,
        layer,
        kind,
        scale=1.0,
        rope=common.rope(own, kind, partial=True),
        qk_norms=common.qk_norms(config, layer),
        **common.biases(config),
    )
    if modes[index] == "reuse":
        stores = {k: x for (x, k), mode in zip(layers, modes, strict=True) if mode == "store"}
        source, q_norm = f"{stores[kind]}.self_attn", attention.qk_norms[:1]
        return replace(attention, kv_shared_from=source, qk_norms=q_norm)
    return replace(
        attention,
        value_norm=RmsNorm(None, config.rms_norm_eps),
        values_from="k_proj" if config.attention_k_eq_v and kind == "full_attention" else "v_proj",
        shares_kv=modes[index] == "store",
    )


def _mixture(config: Any, layer: str, mlp_size: int) -> Layer:
    size = config.moe_intermediate_size
    return ParallelMlpAndExperts(
        name=layer,
        mlp=_mlp(config, layer, mlp_size),
        router=Router(
            name=f"{layer}.router.proj", num_experts=config.num_experts, top_k=config.top_k_experts
        ),
        experts=Experts(name=f"{layer}.experts", size=size, activation=_gated(config)),
        norm_eps=config.rms_norm_eps,
    )


def _per_layer_embedding(config: Any) -> PerLayerEmbedding | None:
    if not (size := getattr(config, "hidden_size_per_layer_input", 0)):
        return None
    if (rows := config.vocab_size_per_layer_input) < config.vocab_size:
        raise not_implemented(f"vocab_size_per_layer_input = {rows}, less than its vocab_size")
    return PerLayerEmbedding(
        rows=rows,
        layers=config.num_hidden_layers,
        size=size,
        norm_eps=config.rms_norm_eps,
        pad_id=config.pad_token_id or 0,
    )
