"""Lowers a model's spec to the features that a platform declares, and says which rung it took."""

from collections.abc import Set
from dataclasses import replace
from enum import IntEnum

from engine.contract import Feature, LayerSpec, ModelSpec
from engine.models.definition import Definition

EVERY_FEATURE = frozenset(Feature)
CACHE_AND_ROPE_FEATURES = frozenset(
    {Feature.LATENT_ATTENTION, Feature.CACHE_GROUPS, Feature.ROPE_POSITIONS}
)
"""These change the model's cache layout or its inputs. Any model can run without them."""


class Rung(IntEnum):
    """How far a model had to be lowered for a platform. A lower number is faster."""

    OWN_OPS = 1
    """The plugin has every op."""
    REWRITE = 2
    """The model is rewritten at load into ops that the plugin has."""
    PRIMITIVES = 3
    """An op is composed of `PrimitiveOps`."""
    TORCH = 4
    """Core's or transformers' torch code runs, without graphs."""


def lowered(
    definition: Definition, features: Set[Feature], max_model_len: int, ranks: int = 1
) -> ModelSpec:
    """One rank's spec, using the best ops that these features allow.

    A feature that cannot be lowered stays in `requires`, for the caller to refuse.
    """
    model = definition.share(ranks, features)
    requires = _ops_for(model.requires, features)
    if model.output_size:
        requires.add(Feature.POOLING)
    windows = {layer.window for layer in model.layers} - {None}
    if Feature.CACHE_GROUPS in features and any(w and w < max_model_len for w in windows):
        model = replace(model, layers=_grouped(model.layers))
        requires.add(Feature.CACHE_GROUPS)
    original = definition.long_rope_after
    if Feature.ROPE_POSITIONS in features and original and original < max_model_len:
        requires.add(Feature.ROPE_POSITIONS)
    return replace(model, requires=frozenset(requires))


def rung(definition: Definition, model: ModelSpec) -> tuple[Rung, str]:
    """The worst rung that any op of the lowered model takes, and a description for the log."""
    best, used = definition.spec.requires, model.requires
    own_experts = {Feature.EXPERTS, Feature.ROUTED_EXPERTS}
    if Feature.TORCH_MODULES in best:
        return Rung.TORCH, "transformers' class runs it, without graphs"
    if Feature.TORCH_MODULES in used:
        return Rung.TORCH, "torch stands in for ops that the platform lacks, without graphs"
    if best & own_experts and not used & own_experts:
        return (
            Rung.PRIMITIVES,
            "the platform has no op for experts, so every expert runs on every token",
        )
    if Feature.LATENT_ATTENTION in best - used:
        return Rung.REWRITE, "the platform has no latent attention, so every head is cached"
    return Rung.OWN_OPS, "the platform has every op that it calls"


def _ops_for(best: Set[Feature], features: Set[Feature]) -> set[Feature]:
    requires = set(best)
    if not {Feature.PRIMITIVES, Feature.TORCH_MODULES} & features:
        return requires
    if Feature.EXPERTS in requires - features:
        requires.remove(Feature.EXPERTS)
        requires |= {Feature.ROUTED_EXPERTS, Feature.PRIMITIVES}
    if Feature.ROUTED_EXPERTS not in features:
        requires.discard(Feature.ROUTED_EXPERTS)
    if Feature.PRIMITIVES in requires - features:
        requires.remove(Feature.PRIMITIVES)
        requires.add(Feature.TORCH_MODULES)
    return requires


def _grouped(layers: tuple[LayerSpec, ...]) -> tuple[LayerSpec, ...]:
    """A cache group for each window: full attention first, then from the widest down."""
    windows = sorted({layer.window for layer in layers}, key=lambda w: (w is not None, -(w or 0)))
    return tuple(replace(layer, cache_group=windows.index(layer.window)) for layer in layers)
