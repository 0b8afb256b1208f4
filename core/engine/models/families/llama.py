"""Llama, and the families that differ from it in a few settings."""

from dataclasses import replace
from typing import Any

from engine.models.families import common
from engine.models.layers.decoder import Block, Decoder
from engine.models.layers.norm import RmsNorm


def llama(config: Any, name: str) -> Decoder:
    blocks = []
    for layer in common.layer_names(config):
        attention = common.attention(config, layer, **common.biases(config))
        mlp = common.mlp(config, layer, bias=config.mlp_bias)
        blocks += common.pre_norm(config, layer, attention, mlp)
    return common.decoder(config, name, blocks)


def smollm3(config: Any, name: str) -> Decoder:
    blocks = []
    for index, (layer, kind) in enumerate(common.typed_layers(config)):
        attention = common.attention(config, layer, kind, **common.biases(config))
        # Despite the setting's name, 1 marks a layer that has rope.
        if not config.no_rope_layers[index]:
            attention = replace(attention, rope=None)
        mlp = common.mlp(config, layer, bias=config.mlp_bias)
        blocks += common.pre_norm(config, layer, attention, mlp)
    return common.decoder(config, name, blocks)


def phi3(config: Any, name: str) -> Decoder:
    rope, blocks = common.rope(config, partial=True), []
    for layer in common.layer_names(config):
        attention = common.attention(config, layer, "sliding_attention", rope=rope, fused_qkv=True)
        mlp = common.mlp(config, layer, names=("gate_up_proj", "down_proj"))
        blocks += common.pre_norm(config, layer, attention, mlp)
    return common.decoder(config, name, blocks)


def olmo3(config: Any, name: str) -> Decoder:
    """Post-norm: its norms follow attention and the MLP."""
    eps, blocks = config.rms_norm_eps, []
    for layer, kind in common.typed_layers(config):
        attention = common.attention(
            config,
            layer,
            kind,
            qk_norms=common.qk_norms(config, layer),
            norms_across_heads=True,
            **common.biases(config),
        )
        blocks += [
            Block(None, attention, RmsNorm(f"{layer}.post_attention_layernorm", eps)),
            Block(
                None, common.mlp(config, layer), RmsNorm(f"{layer}.post_feedforward_layernorm", eps)
            ),
        ]
    return common.decoder(config, name, blocks)
