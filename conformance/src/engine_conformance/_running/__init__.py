"""The `simulated` and `device` tiers, which run a plugin's code. Importing them loads no torch."""

from engine_conformance._running._catalog import CHECKS
from engine_conformance._running._tier import run_tier

__all__ = ["CHECKS", "run_tier"]
