"""Granite 3, which is Llama with four multipliers, and Granite 4, with Mamba 2 and experts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from engine.contract import RecurrenceSpec
from engine.models.definition import activation_named, not_implemented
from engine.models.families import common
from engine.models.layers.attention import Attention
from engine.models.layers.decoder import Block, Decoder
from engine.models.layers.experts import Experts, MixtureOfExperts
from engine.models.layers.layer import Layer
from engine.models.layers.mamba import Mamba2
from engine.models.layers.mlp import Mlp
from engine.models.layers.router import Router

_ALIASES = (
    ("_moe.experts.gate_up_proj", "_moe.input_linear.weight"),
    ("_moe.experts.down_proj", "_moe.output_linear.weight"),
    ("_moe.router.weight", "_moe.router.layer.weight"),
)


def granite(config: Any, name: str) -> Decoder:
    blocks = []
    for layer in common.layer_names(config):
        mlp = common.mlp(config, layer, bias=config.mlp_bias)
        blocks += common.pre_norm(config, layer, _attention(config, layer, has_rope=True), mlp)
    return _with_multipliers(config, name, blocks)


def granitemoehybrid(config: Any, name: str) -> Decoder:
    if (positions := config.position_embedding_type) not in (None, "nope", "rope"):
        raise not_implemented(f"position_embedding_type = {positions!r}")
    blocks = []
    for layer, kind in common.typed_layers(config, ("linear_attention", "full_attention")):
        attends = kind == "full_attention"
        mixer = _attention(config, layer, positions == "rope") if attends else _mamba(config, layer)
        blocks += common.pre_norm(config, layer, mixer, _feed_forward(config, layer))
    return replace(_with_multipliers(config, name, blocks), aliases=_ALIASES)


def _with_multipliers(config: Any, name: str, blocks: Sequence[Block]) -> Decoder:
    return common.decoder(
        config,
        name,
        (replace(block, scale=float(config.residual_multiplier)) for block in blocks),
        embedding_scale=float(config.embedding_multiplier),
        logit_scale=1 / config.logits_scaling,
    )


def _attention(config: Any, layer: str, has_rope: bool) -> Attention:
    rope, scale = common.rope(config) if has_rope else None, config.attention_multiplier
    return common.attention(config, layer, scale=scale, rope=rope, **common.biases(config))


def _mamba(config: Any, layer: str) -> Mamba2:
    return Mamba2(
        name=f"{layer}.mamba",
        spec=RecurrenceSpec(
            kind="selective_scan",
            heads=config.mamba_n_heads,
            key_heads=config.mamba_n_groups,
            key_size=config.mamba_d_state,
            value_size=config.mamba_d_head,
        ),
        kernel_size=config.mamba_d_conv,
        activation=activation_named(config.hidden_act),
        norm_eps=config.rms_norm_eps,
        bias=config.mamba_proj_bias,
        conv_bias=config.mamba_conv_bias,
        time_step_limit=tuple(map(float, config.time_step_limit or (0, math.inf))),
    )


def _feed_forward(config: Any, layer: str) -> Layer:
    activation, block = common.gated(config), f"{layer}.block_sparse_moe"
    shared = Mlp(
        name=f"{layer}.shared_mlp",
        size=config.shared_intermediate_size,
        activation=activation,
        names=("input_linear", "output_linear"),
    )
    if not (count := config.num_local_experts):
        return shared
    return MixtureOfExperts(
        router=Router(name=f"{block}.router", num_experts=count, top_k=config.num_experts_per_tok),
        experts=Experts(
            name=f"{block}.experts", size=config.intermediate_size, activation=activation
        ),
        shared=shared,
    )
