"""MiniMax-M2: Mixtral's experts under a sigmoid router, with norms across the heads."""

from dataclasses import replace
from typing import Any

from engine.models.definition import require_settings
from engine.models.families import common, mistral
from engine.models.layers.decoder import Decoder


def minimax_m2(config: Any, name: str) -> Decoder:
    require_settings(
        config,
        scoring_func="sigmoid",
        use_routing_bias=True,
        use_qk_norm=True,
        qk_norm_type="per_layer",
        shared_intermediate_size=0,
    )
    rope, blocks = common.rope(config, partial=True), []
    for layer in common.layer_names(config):
        norms = common.qk_norms(config, layer)
        attention = common.attention(
            config, layer, rope=rope, qk_norms=norms, norms_across_heads=True
        )
        mixture = mistral.mixture(config, layer)
        bias = f"{layer}.block_sparse_moe.e_score_correction_bias"
        router = replace(mixture.router, scoring_func="sigmoid", correction_bias=bias)
        blocks += common.pre_norm(config, layer, attention, replace(mixture, router=router))
    return common.decoder(config, name, blocks, aliases=mistral.MOE_ALIASES)
