"""A check of the running tiers, and the list in which a module declares its checks."""

from collections.abc import Callable
from typing import NamedTuple

from engine.contract import Feature
from engine_conformance._running._cases._ops import SHARED_MODEL_CHECKS
from engine_conformance._running._fixtures._harness import Harness

Run = Callable[[Harness], None]
Register = Callable[[Run], Run]


class Check(NamedTuple):
    id: str
    description: str
    run: Run
    suspect: str
    """The role and method that a finding points at, unless it has a location of its own."""
    fix: str
    blocking: bool = False
    """No later check can run if this one fails."""
    whole_engine: bool = False
    """It starts the engine, so its process must not hold the device or a rank's environment."""

    @property
    def refusable(self) -> bool:
        """Whether `Unsupported` makes it a skip. What every platform must do, none may refuse."""
        is_op_or_shape = self.id in SHARED_MODEL_CHECKS and self.id != "worker.logits"
        return is_op_or_shape or self.id.startswith(("feature.", "setting.", "size."))


class CheckList(list[Check]):
    """Its methods are decorators. Checks run in the order in which they are added."""

    def add(
        self,
        id: str,
        description: str,
        *,
        suspect: str,
        fix: str,
        blocking: bool = False,
        whole_engine: bool = False,
    ) -> Register:
        def register(run: Run) -> Run:
            self.append(Check(id, description, run, suspect, fix, blocking, whole_engine))
            return run

        return register

    def add_feature(
        self, feature: Feature, description: str, *, suspect: str, fix: str
    ) -> Register:
        """The check `feature.NAME`, which is skipped unless the platform declares the feature."""
        id = f"feature.{feature.replace('_', '-')}"
        add = self.add(
            id, description, suspect=suspect, fix=f"{fix} Or drop Feature.{feature.name}."
        )

        def register(run: Run) -> Run:
            def run_if_declared(harness: Harness) -> None:
                harness.skip_unless_declared(feature)
                run(harness)

            return add(run_if_declared)

        return register
