"""The child process, which has core plan a model of each family for the platform."""

import json
import sys
import tempfile
from typing import Any

from engine import ConfigError
from engine.contract import Unsupported
from engine_conformance._child import send
from engine_conformance._core_models import (
    Definition,
    defined,
    family_names,
    lowered,
    planned,
    rung,
)
from engine_conformance._results import TierUnavailable, UsageError
from engine_conformance._running._fixtures._platform import PlatformUnderTest
from engine_conformance._running._runner import find_platform

OTHERS = "any other"
_CONTEXT = 4096
# A family's example has transformers' defaults, unless those lack what its published models have.
_SETTINGS: dict[str, dict[str, Any]] = {
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "glm4_moe": {"head_dim": 128},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "lfm2": {
        "num_hidden_layers": 2,
        "layer_types": ["conv", "full_attention"],
        "hidden_size": 2048,
    },
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    OTHERS: {"model_type": "olmo", "num_hidden_layers": 1},
}


def examples() -> dict[str, Definition]:
    with tempfile.TemporaryDirectory() as folder:
        return {
            name: defined({"model_type": name} | _SETTINGS.get(name, {}), folder)
            for name in (*family_names(), OTHERS)
        }


def placed(under_test: PlatformUnderTest, name: str, model: Definition) -> dict[str, Any]:
    """The fields of a `Family`."""
    context, best = min(_CONTEXT, model.max_positions), model.spec.requires
    try:
        form = planned(under_test, model, {"max_model_len": context}).model
    except (Unsupported, ConfigError) as refusal:
        declared = under_test.capabilities().features
        needs = lowered(model, declared, context).requires - declared
        # Core's own words only repeat the features.
        reason = "the platform lacks features that nothing stands in for" if needs else refusal
        lifted_by = best - declared - needs
        step = None
    else:
        (step, reason), needs = rung(model, form), frozenset()
        lifted_by = best - form.requires if step > 1 else frozenset()
    return {
        "name": name,
        "rung": step,
        "reason": str(reason),
        "needs": sorted(needs),
        "lifted_by": sorted(lifted_by),
    }


def main(platform: str, options: dict[str, str]) -> None:
    reasons = []
    for simulate in False, True:
        try:
            under_test = find_platform(platform, simulate, options)
        except TierUnavailable as reason:
            reasons.append(str(reason))
        except UsageError as error:
            return send({"UsageError": str(error)})
        else:
            families = [placed(under_test, *example) for example in examples().items()]
            return send({"simulated": simulate, "families": families})
    return send({"TierUnavailable": "\n".join(reasons)})


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
