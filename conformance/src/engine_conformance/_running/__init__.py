"""The `simulated` and `device` tiers, which run a plugin's code. Importing them loads no torch.

`_tier` starts `_runner` in a child process, which runs `_checks`. A check builds a model from
`_cases`, runs it on the plugin through `_fixtures`, and compares the result with `_reference`.
"""

from engine_conformance._running._checks import CHECKS
from engine_conformance._running._checks._real_model import MODEL_CHECKS
from engine_conformance._running._tier import run_tier

__all__ = ["CHECKS", "MODEL_CHECKS", "run_tier"]
