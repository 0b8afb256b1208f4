"""Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, and gated attention in the others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from engine.contract import RecurrenceSpec
from engine.models.definition import activation_named, not_implemented, require_settings
from engine.models.families import common, qwen
from engine.models.layers.decoder import Decoder
from engine.models.layers.delta_net import GatedDeltaNet
from engine.models.layers.experts import MixtureOfExperts
from engine.models.layers.layer import Layer
from engine.models.layers.mlp import Mlp
from engine.models.layers.norm import RmsNorm


def qwen3_5(config: Any, name: str) -> Decoder:
    return _hybrid(config, name, [common.mlp(config, x) for x in common.layer_names(config)])


def qwen3_5_moe(config: Any, name: str) -> Decoder:
    require_settings(config, norm_topk_prob=True)
    return _hybrid(config, name, [_mixture(config, x) for x in common.layer_names(config)])


def qwen3_next(config: Any, name: str) -> Decoder:
    mlps = [
        _mixture(config, layer) if qwen.has_experts(config, index) else common.mlp(config, layer)
        for index, layer in enumerate(common.layer_names(config))
    ]
    return _hybrid(config, name, mlps, stored_by_key_head=True)


def _hybrid(
    config: Any, name: str, mlps: Sequence[Layer], stored_by_key_head: bool = False
) -> Decoder:
    require_settings(config, attn_output_gate=True)
    if (gate := getattr(config, "output_gate_type", None)) not in (None, "swish", "silu"):
        raise not_implemented(f"output_gate_type = {gate!r}")
    rope, blocks = common.rope(config, partial=True), []
    layers = common.typed_layers(config, ("linear_attention", "full_attention"))
    for (layer, kind), mlp in zip(layers, mlps, strict=True):
        mixer: Layer
        if kind == "linear_attention":
            mixer = _delta_net(config, layer, stored_by_key_head)
        else:
            norms = common.qk_norms(config, layer, zero_centered=True)
            mixer = common.attention(
                config, layer, rope=rope, qk_norms=norms, output_gate=True, **common.biases(config)
            )
        blocks += common.pre_norm(config, layer, mixer, mlp, zero_centered=True)
    final_norm = RmsNorm("model.norm", config.rms_norm_eps, zero_centered=True)
    return common.decoder(config, name, blocks, final_norm=final_norm, unused=("mtp.",))


def _delta_net(config: Any, layer: str, stored_by_key_head: bool) -> GatedDeltaNet:
    return GatedDeltaNet(
        name=f"{layer}.linear_attn",
        spec=RecurrenceSpec(
            kind="gated_delta_rule",
            heads=config.linear_num_value_heads,
            key_heads=config.linear_num_key_heads,
            key_size=config.linear_key_head_dim,
            value_size=config.linear_value_head_dim,
        ),
        kernel_size=config.linear_conv_kernel_dim,
        activation=activation_named(config.hidden_act),
        norm_eps=config.rms_norm_eps,
        stored_by_key_head=stored_by_key_head,
    )


def _mixture(config: Any, layer: str) -> MixtureOfExperts:
    name, size = f"{layer}.mlp.shared_expert", config.shared_expert_intermediate_size
    shared = Mlp(name=name, size=size, activation=common.gated(config))
    return replace(qwen.mixture(config, layer), shared=shared, shared_gate=f"{name}_gate")
