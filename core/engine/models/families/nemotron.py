"""Nemotron-H and Nemotron 3: each layer is one of Mamba 2, attention, an MLP or experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from engine.contract import RecurrenceSpec
from engine.models.definition import activation_named, require_settings
from engine.models.families import common, deepseek
from engine.models.layers.attention import Attention
from engine.models.layers.builder import Builder
from engine.models.layers.decoder import Block, Decoder
from engine.models.layers.experts import Experts, MixtureOfExperts
from engine.models.layers.layer import Layer
from engine.models.layers.mamba import Mamba2
from engine.models.layers.mlp import Mlp, SquaredRelu
from engine.models.layers.norm import RmsNorm

Tensor = TypeVar("Tensor")

_NAMES = ("up_proj", "down_proj")


def nemotron_h(config: Any, name: str) -> Decoder:
    require_settings(config, mlp_hidden_act="relu2", attention_bias=False, sliding_window=None)
    mixers: dict[str, Callable[[Any, str], Layer]] = {
        "linear_attention": _mamba,
        "full_attention": _attention,
        "mlp": lambda config, mixer: _mlp(config, mixer, config.intermediate_size),
        "moe": _mixture,
    }
    eps, blocks = config.layer_norm_epsilon, []
    for index, (_, kind) in enumerate(common.typed_layers(config, list(mixers))):
        layer = f"backbone.layers.{index}"
        blocks.append(Block(RmsNorm(f"{layer}.norm", eps), mixers[kind](config, f"{layer}.mixer")))
    config.tie_word_embeddings = False  # transformers' class never ties them.
    return common.decoder(
        config,
        name,
        blocks,
        embedding="backbone.embeddings",
        final_norm=RmsNorm("backbone.norm_f", eps),
        aliases=(("backbone.", "model."),),
        unused=("mtp.",),
    )


@dataclass(frozen=True, kw_only=True)
class LatentMixture(MixtureOfExperts):
    """LatentMoE: the routed experts work in a smaller space than the router and shared expert."""

    name: str
    latent_size: int
    bias: bool

    def _routed(self, builder: Builder[Tensor]) -> Callable[[Tensor], Tensor]:
        name, size, width = self.name, self.latent_size, builder.hidden_size
        route, mix = self.router.weights(builder), self.experts.mix(builder, self.router, size)
        narrow = builder.linear(
            builder.projection(f"{name}.fc1_latent_proj", size, width, self.bias)
        )
        full = builder.projection(f"{name}.fc2_latent_proj", width, size, self.bias)
        widen = builder.linear(builder.row_shard(full, range(size)))
        return lambda x: widen(mix(narrow(x), route(x)))


def _attention(config: Any, name: str) -> Attention:
    return common.attention(config, name, name=name, rope=None)


def _mamba(config: Any, name: str) -> Mamba2:
    return Mamba2(
        name=name,
        spec=RecurrenceSpec(
            kind="selective_scan",
            heads=config.mamba_num_heads,
            key_heads=config.n_groups,
            key_size=config.ssm_state_size,
            value_size=config.mamba_head_dim,
        ),
        kernel_size=config.conv_kernel,
        activation=activation_named(config.mamba_hidden_act),
        norm_eps=config.layer_norm_epsilon,
        bias=config.use_bias,
        conv_bias=config.use_conv_bias,
        time_step_limit=tuple(map(float, config.time_step_limit)),
    )


def _mlp(config: Any, name: str, size: int) -> Mlp:
    return Mlp(name=name, size=size, activation=SquaredRelu(), bias=config.mlp_bias, names=_NAMES)


def _mixture(config: Any, name: str) -> MixtureOfExperts:
    router, size = deepseek.router(config, f"{name}.gate"), config.moe_intermediate_size
    experts = Experts(name=f"{name}.experts", size=size, activation=SquaredRelu(), names=_NAMES)
    shared = _mlp(config, f"{name}.shared_experts", config.moe_shared_expert_intermediate_size)
    if config.moe_latent_size is None:
        return MixtureOfExperts(router=router, experts=experts, shared=shared)
    return LatentMixture(
        router=router,
        experts=experts,
        shared=shared,
        name=name,
        latent_size=config.moe_latent_size,
        bias=config.mlp_bias,
    )
