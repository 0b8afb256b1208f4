"""gpt-oss: attention sinks, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace
from typing import Any

from engine.models.families import common
from engine.models.layers.decoder import Decoder
from engine.models.layers.experts import Experts, MixtureOfExperts
from engine.models.layers.mlp import ClampedSwiGlu
from engine.models.layers.router import Router


def gpt_oss(config: Any, name: str) -> Decoder:
    blocks = []
    for layer, kind in common.typed_layers(config):
        attention = common.attention(config, layer, kind, **common.biases(config))
        attention = replace(attention, spec=replace(attention.spec, sinks=True))
        router = Router(
            name=f"{layer}.mlp.router",
            num_experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            bias=True,
        )
        experts = Experts(
            name=f"{layer}.mlp.experts",
            size=config.intermediate_size,
            activation=ClampedSwiGlu(config.swiglu_alpha, float(config.swiglu_limit)),
            bias=True,
            stacks_transposed=True,
            interleaved=True,
        )
        mixture = MixtureOfExperts(router=router, experts=experts)
        blocks += common.pre_norm(config, layer, attention, mixture)
    return common.decoder(config, name, blocks)
