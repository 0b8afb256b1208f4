"""Qwen2 and Qwen3, with the text models of Qwen3-VL."""

from typing import Any

from engine.models.definition import require_settings
from engine.models.families import common
from engine.models.layers.attention import Attention
from engine.models.layers.decoder import Decoder
from engine.models.layers.experts import Experts, MixtureOfExperts
from engine.models.layers.router import Router


def qwen2(config: Any, name: str) -> Decoder:
    blocks = []
    for layer, kind in common.typed_layers(config):
        attention = common.attention(config, layer, kind, qkv_bias=True)
        blocks += common.pre_norm(config, layer, attention, common.mlp(config, layer))
    return common.decoder(config, name, blocks)


def qwen3(config: Any, name: str) -> Decoder:
    blocks = []
    for layer, kind in common.typed_layers(config):
        attention = _attention(config, layer, kind)
        blocks += common.pre_norm(config, layer, attention, common.mlp(config, layer))
    return common.decoder(config, name, blocks)


def qwen3_vl(config: Any, name: str) -> Decoder:
    """Text has the same position on all three axes of M-RoPE, which makes it an ordinary rope."""
    blocks = []
    for layer in common.layer_names(config):
        attention = _attention(config, layer, "full_attention")
        blocks += common.pre_norm(config, layer, attention, common.mlp(config, layer))
    return common.decoder(config, name, blocks)


def qwen3_moe(config: Any, name: str, stacks_transposed: bool = False) -> Decoder:
    blocks = []
    for index, layer in enumerate(common.layer_names(config)):
        attention = _attention(config, layer, "sliding_attention")
        sparse = has_experts(config, index)
        mlp = mixture(config, layer, stacks_transposed) if sparse else common.mlp(config, layer)
        blocks += common.pre_norm(config, layer, attention, mlp)
    return common.decoder(config, name, blocks)


def qwen3_vl_moe(config: Any, name: str) -> Decoder:
    require_settings(config, norm_topk_prob=True)
    return qwen3_moe(config, name, stacks_transposed=True)


def has_experts(config: Any, index: int) -> bool:
    on_step = (index + 1) % config.decoder_sparse_step == 0
    return bool(config.num_experts) and on_step and index not in config.mlp_only_layers


def mixture(config: Any, layer: str, stacks_transposed: bool = False) -> MixtureOfExperts:
    return MixtureOfExperts(
        router=Router(
            name=f"{layer}.mlp.gate",
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            renormalize=getattr(config, "norm_topk_prob", True),
        ),
        experts=Experts(
            name=f"{layer}.mlp.experts",
            size=config.moe_intermediate_size,
            activation=common.gated(config),
            stacks_transposed=stacks_transposed,
        ),
    )


def _attention(config: Any, layer: str, kind: str) -> Attention:
    norms = common.qk_norms(config, layer)
    return common.attention(config, layer, kind, qk_norms=norms, **common.biases(config))
