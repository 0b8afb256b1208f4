"""Mistral, Ministral and Mixtral."""

from dataclasses import replace
from typing import Any

from engine.models.families import common
from engine.models.layers.decoder import Decoder
from engine.models.layers.experts import Experts, MixtureOfExperts
from engine.models.layers.router import Router

MOE_ALIASES = ((".block_sparse_moe.", ".mlp."),)


def mistral(config: Any, name: str) -> Decoder:
    """Also Ministral: transformers reads a `mistral` config with `layer_types` as that type."""
    blocks = []
    for layer, kind in common.typed_layers(config):
        attention = common.attention(config, layer, kind)
        blocks += common.pre_norm(config, layer, attention, common.mlp(config, layer))
    return common.decoder(config, name, blocks)


def ministral3(config: Any, name: str) -> Decoder:
    rope, blocks = common.rope(config), []
    rope = replace(rope, llama_4_scaling_beta=rope.parameters.get("llama_4_scaling_beta") or 0.0)
    for layer in common.layer_names(config):
        attention = common.attention(config, layer, "sliding_attention", rope=rope)
        blocks += common.pre_norm(config, layer, attention, common.mlp(config, layer))
    return common.decoder(config, name, blocks)


def mixtral(config: Any, name: str) -> Decoder:
    blocks = []
    for layer in common.layer_names(config):
        attention = common.attention(config, layer, "sliding_attention")
        blocks += common.pre_norm(config, layer, attention, mixture(config, layer))
    return common.decoder(config, name, blocks, aliases=MOE_ALIASES)


def mixture(config: Any, layer: str) -> MixtureOfExperts:
    return MixtureOfExperts(
        router=Router(
            name=f"{layer}.block_sparse_moe.gate",
            num_experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
        ),
        experts=Experts(
            name=f"{layer}.block_sparse_moe.experts",
            size=config.intermediate_size,
            activation=common.gated(config),
            names=("w1", "w3", "w2"),
        ),
    )
