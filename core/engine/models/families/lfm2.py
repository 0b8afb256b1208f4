"""LFM2: gated short convolutions in most layers, and attention in the others."""

from collections.abc import Sequence
from typing import Any

from engine.models.families import common
from engine.models.layers.decoder import Block, Decoder
from engine.models.layers.experts import Experts, MixtureOfExperts
from engine.models.layers.layer import Layer
from engine.models.layers.mlp import Gated, Mlp
from engine.models.layers.norm import RmsNorm
from engine.models.layers.recurrent import ShortConvolution
from engine.models.layers.router import Router

_NAMES = ("w1", "w3", "w2")


def lfm2(config: Any, name: str) -> Decoder:
    size, step = config.intermediate_size, config.block_multiple_of
    if config.block_auto_adjust_ff_dim:
        size = 2 * size // 3
        if config.block_ffn_dim_multiplier is not None:
            size = -(-int(config.block_ffn_dim_multiplier * size) // step) * step
    return _decoder(config, name, [_mlp(layer, size) for layer in common.layer_names(config)])


def lfm2_moe(config: Any, name: str) -> Decoder:
    layers, dense = common.layer_names(config), config.num_dense_layers
    mlps = [_mlp(layer, config.intermediate_size) for layer in layers[:dense]]
    return _decoder(config, name, [*mlps, *(_mixture(config, layer) for layer in layers[dense:])])


def _decoder(config: Any, name: str, mlps: Sequence[Layer]) -> Decoder:
    eps, blocks = config.norm_eps, []
    layers = common.typed_layers(config, ("conv", "full_attention"))
    for (layer, kind), mlp in zip(layers, mlps, strict=True):
        blocks += [
            Block(RmsNorm(f"{layer}.operator_norm", eps), _mixer(config, layer, kind)),
            Block(RmsNorm(f"{layer}.ffn_norm", eps), mlp),
        ]
    return common.decoder(config, name, blocks, final_norm=RmsNorm("model.embedding_norm", eps))


def _mixer(config: Any, layer: str, kind: str) -> Layer:
    if kind == "conv":
        return ShortConvolution(
            name=f"{layer}.conv",
            channels=config.hidden_size,
            kernel_size=config.conv_L_cache,
            bias=config.conv_bias,
        )
    norms = tuple(RmsNorm(f"{layer}.self_attn.{x}_layernorm", config.norm_eps) for x in "qk")
    return common.attention(config, layer, qk_norms=norms, out_name="out_proj")


def _mlp(layer: str, size: int) -> Mlp:
    return Mlp(name=f"{layer}.feed_forward", size=size, activation=Gated("silu"), names=_NAMES)


def _mixture(config: Any, layer: str) -> MixtureOfExperts:
    name, size = f"{layer}.feed_forward", config.moe_intermediate_size
    return MixtureOfExperts(
        router=Router(
            name=f"{name}.gate",
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            renormalize=config.norm_topk_prob,
            eps=1e-6,
            scoring_func="sigmoid",
            correction_bias=f"{name}.expert_bias" if config.use_expert_bias else None,
            scale=float(config.routed_scaling_factor),
        ),
        experts=Experts(name=f"{name}.experts", size=size, activation=Gated("silu"), names=_NAMES),
    )
