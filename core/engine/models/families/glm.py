"""GLM-4, and its successors with DeepSeek-V3's experts."""

from dataclasses import replace
from typing import Any

from engine.models.families import common, deepseek
from engine.models.layers.decoder import Decoder
from engine.models.layers.norm import RmsNorm


def glm4(config: Any, name: str) -> Decoder:
    rope, blocks = common.rope(config, partial=True, interleaved=True), []
    for layer in common.layer_names(config):
        attention = common.attention(config, layer, rope=rope, qkv_bias=config.attention_bias)
        mlp = common.mlp(config, layer, names=("gate_up_proj", "down_proj"))
        pair = common.pre_norm(config, layer, attention, mlp)
        blocks += [
            replace(block, post_norm=RmsNorm(f"{layer}.post_{part}_layernorm", config.rms_norm_eps))
            for block, part in zip(pair, ("self_attn", "mlp"), strict=True)
        ]
    return common.decoder(config, name, blocks)


def glm4_moe(config: Any, name: str) -> Decoder:
    rope, blocks = common.rope(config, partial=True), []
    for index, layer in enumerate(common.layer_names(config)):
        norms = common.qk_norms(config, layer) if config.use_qk_norm else ()
        attention = common.attention(
            config, layer, rope=rope, qkv_bias=config.attention_bias, qk_norms=norms
        )
        dense = index < config.first_k_dense_replace
        mlp = common.mlp(config, layer) if dense else deepseek.mixture(config, layer)
        blocks += common.pre_norm(config, layer, attention, mlp)
    return common.decoder(config, name, blocks, unused=deepseek.mtp_layers(config))


def glm4_moe_lite(config: Any, name: str) -> Decoder:
    has_experts = [kind == "sparse" for kind in config.mlp_layer_types]
    return deepseek.latent_decoder(config, name, has_experts)
