"""DeepSeek-V3: latent attention, and experts under a sigmoid router beside a shared one."""

import math
from collections.abc import Sequence
from typing import Any

from engine.models.definition import not_implemented, require_settings
from engine.models.families import common
from engine.models.layers.decoder import Decoder
from engine.models.layers.experts import Experts, MixtureOfExperts
from engine.models.layers.latent_attention import LatentAttention
from engine.models.layers.mlp import Mlp
from engine.models.layers.router import Router


def deepseek_v3(config: Any, name: str) -> Decoder:
    require_settings(config, moe_layer_freq=1)
    first = config.first_k_dense_replace
    return latent_decoder(config, name, [i >= first for i in range(config.num_hidden_layers)])


def latent_decoder(config: Any, name: str, has_experts: Sequence[bool]) -> Decoder:
    blocks = []
    for layer, sparse in zip(common.layer_names(config), has_experts, strict=True):
        mlp = mixture(config, layer) if sparse else common.mlp(config, layer)
        blocks += common.pre_norm(config, layer, _attention(config, layer), mlp)
    return common.decoder(config, name, blocks, unused=mtp_layers(config))


def mtp_layers(config: Any) -> tuple[str, ...]:
    """The prefixes of the multi-token prediction (MTP) layers, which follow the model's own.

    Users disable MTP by setting the count to 0, which leaves one such layer in the files.
    """
    first, count = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", 0) or 1
    return tuple(f"layers.{index}." for index in range(first, first + count))


def router(config: Any, name: str) -> Router:
    require_settings(config, scoring_func="sigmoid", topk_method="noaux_tc")
    return Router(
        name=name,
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        renormalize=bool(config.norm_topk_prob),
        scoring_func="sigmoid",
        correction_bias=f"{name}.e_score_correction_bias",
        num_groups=config.n_group,
        top_k_groups=config.topk_group,
        scale=float(config.routed_scaling_factor),
    )


def mixture(config: Any, layer: str) -> MixtureOfExperts:
    if not config.n_shared_experts:
        raise not_implemented(f"n_shared_experts = {config.n_shared_experts}")
    size, activation = config.moe_intermediate_size, common.gated(config)
    shared_size = size * config.n_shared_experts
    return MixtureOfExperts(
        router=router(config, f"{layer}.mlp.gate"),
        experts=Experts(name=f"{layer}.mlp.experts", size=size, activation=activation),
        shared=Mlp(name=f"{layer}.mlp.shared_experts", size=shared_size, activation=activation),
    )


def _attention(config: Any, layer: str) -> LatentAttention:
    rope = common.rope(config, interleaved=bool(config.rope_interleave))
    key_size = config.qk_nope_head_dim + config.qk_rope_head_dim
    if config.v_head_dim > key_size:
        raise not_implemented(f"v_head_dim = {config.v_head_dim}, more than its keys' size")
    scale = key_size**-0.5
    if rope.rope_type != "default" and (weight := rope.parameters.get("mscale_all_dim")):
        scale *= (1 + 0.1 * weight * math.log(max(rope.factor, 1))) ** 2
    return LatentAttention(
        name=f"{layer}.self_attn",
        heads=config.num_attention_heads,
        q_lora_rank=config.q_lora_rank,
        latent_size=config.kv_lora_rank,
        nope_size=config.qk_nope_head_dim,
        value_size=config.v_head_dim,
        rope=rope,
        scale=scale,
        bias=config.attention_bias,
    )
