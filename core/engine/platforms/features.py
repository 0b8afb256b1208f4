"""Keeps a plugin from claiming features that are newer than it.

A plugin for 1.0 that declares `frozenset(Feature)` would otherwise claim each later one too.
"""

import logging
from dataclasses import replace
from functools import cache

from packaging.specifiers import SpecifierSet

from engine.contract import Capabilities, Feature

logger = logging.getLogger(__name__)

FEATURES_BY_RELEASE = {
    "1.0": {Feature.OVERLAP, Feature.EXPERTS, Feature.TENSOR_PARALLEL, Feature.TORCH_MODULES},
    "1.1": {
        Feature.PRIMITIVES,
        Feature.ROUTED_EXPERTS,
        Feature.LATENT_ATTENTION,
        Feature.ATTENTION_SINKS,
        Feature.CACHE_GROUPS,
        Feature.ROPE_POSITIONS,
        Feature.CAUSAL_CONV,
        Feature.GATED_DELTA_RULE,
        Feature.SELECTIVE_SCAN,
        Feature.POOLING,
        Feature.BIDIRECTIONAL_ATTENTION,
        Feature.INPUT_EMBEDDINGS,
        Feature.LORA,
    },
}


def known_features(core_range: SpecifierSet) -> frozenset[Feature]:
    """The features of the oldest release of core that the range admits."""
    known: set[Feature] = set()
    for release, added in FEATURES_BY_RELEASE.items():
        known |= added
        # Any of its patch releases will do, as in `>=1.0.2`.
        if core_range.contains(release) or core_range.contains(f"{release}.999"):
            break
    return frozenset(known)


def without_unknown_features(
    platform: str, capabilities: Capabilities, known: frozenset[Feature]
) -> Capabilities:
    if not (unknown := frozenset(Feature).intersection(capabilities.features) - known):
        return capabilities
    _warn_once(platform, unknown)
    return replace(capabilities, features=known.intersection(capabilities.features))


@cache
def _warn_once(platform: str, unknown: frozenset[Feature]) -> None:
    logger.warning(
        "The platform %s declares features that are newer than the oldest core its plugin "
        "accepts, so they are ignored: %s. If it implements them, the plugin must require "
        "core>=%s.",
        platform,
        ", ".join(sorted(unknown)),
        [release for release, added in FEATURES_BY_RELEASE.items() if added & unknown][-1],
    )
