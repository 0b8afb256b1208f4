"""What the checks of one process share: the platform, and the loaded worker."""

import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from engine import sdk
from engine.contract import CacheBudget, Feature
from engine_conformance._patches import CoreWatch
from engine_conformance._running._assertions import Location, Skipped, failure_note
from engine_conformance._running._cases._ops import cases_of
from engine_conformance._running._cases._synthetic import Case, SyntheticModel
from engine_conformance._running._fixtures._batches import Seq
from engine_conformance._running._fixtures._comparison import assert_correct
from engine_conformance._running._fixtures._driver import WorkerDriver
from engine_conformance._running._fixtures._platform import PlatformUnderTest, location_of
from engine_conformance._running._fixtures._scenarios import Scenario, prefill_and_decode
from engine_conformance._shapes import Shapes
from engine_conformance._wheel import within

_STEP_TIMEOUT = 60
"""Seconds to wait for the result of a tiny model's step."""


class Harness:
    def __init__(
        self,
        under_test: PlatformUnderTest,
        folder: Path,
        isolate_cases: bool = False,
        time_limit: float = 600,
    ) -> None:
        self.under_test, self.folder, self.time_limit = under_test, folder, time_limit
        self.isolate_cases = isolate_cases
        """Set once a model of many cases has crashed its process, so that each is loaded alone."""
        self.core_watch: CoreWatch | None = None
        self._shared: dict[object, tuple[WorkerDriver, list[Seq]] | None] = {}
        self._components: dict[str, Any] = {}
        self._loaded: tuple[object, WorkerDriver] | None = None

    def watch_core(self) -> CoreWatch:
        """Starts to note changes to core, for `worker.patches`."""
        package = self.under_test.package
        self.core_watch = CoreWatch(exclude=lambda name: within(name, package))
        return self.core_watch

    def create(
        self, model: SyntheticModel, cache_dir: Path | None = None, **settings: Any
    ) -> WorkerDriver:
        """A new worker, not yet loaded. The one before is closed, as core has only one."""
        self.close()
        cache_dir = cache_dir or Path(tempfile.mkdtemp(dir=self.folder), "cache")
        config = self.under_test.worker_config(model.spec, cache_dir, **settings)
        return WorkerDriver(
            self.under_test,
            model,
            config,
            self._components,
            min(_STEP_TIMEOUT, self.time_limit / 2),
        )

    def load(self, model: SyntheticModel, **settings: Any) -> tuple[WorkerDriver, CacheBudget]:
        """A worker that has its weights. The caller sizes its cache, and calls `allocate`."""
        driver = self.create(model, **settings)
        self._loaded = None, driver
        return driver, driver.load()

    def start(
        self, model: SyntheticModel, num_blocks: int | None = None, **settings: Any
    ) -> WorkerDriver:
        """A started worker with all blocks free. The last one is kept if it is the same."""
        key = model, num_blocks, settings
        if self._loaded is None or self._loaded[0] != key:
            driver, _ = self.load(model, **settings)
            driver.num_blocks = num_blocks or driver.num_blocks
            driver.allocate()
            self._loaded = key, driver
        self._loaded[1].free_blocks()
        return self._loaded[1]

    @property
    def stepping(self) -> bool:
        """Whether a step was cut short. By then it is too late to refuse anything."""
        return self._loaded is not None and self._loaded[1].stepping

    def close(self) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded:
            loaded[1].worker.close()
        # Dynamo's limit on recompiles is meant for one model in a process.
        if dynamo := sys.modules.get("torch._dynamo"):
            dynamo.reset()

    def long_limits(self) -> dict[str, Any]:
        """Settings with a context that is longer than the tiles that kernels work in."""
        size = self.under_test.capabilities().block_size
        return self.under_test.limits(
            max_model_len=max(256, 4 * size),
            max_num_seqs=4,
            max_num_batched_tokens=max(128, 2 * size),
        )

    @property
    def shapes(self) -> Shapes:
        return self.under_test.shapes

    def model(self, *cases: Case, **fields: Any) -> SyntheticModel:
        return SyntheticModel(cases, self.shapes, **fields)

    def plain_model(self) -> SyntheticModel:
        return self.model(*cases_of(self.shapes, "attention.causal"))

    def skip_unless_declared(self, feature: Feature) -> None:
        if feature not in self.under_test.capabilities().features:
            raise Skipped(f"the platform does not declare Feature.{feature.name}")

    def models(self, cases: Iterable[Case], **settings: Any) -> list[SyntheticModel]:
        """The cases that the platform takes, in as few models as it lets them share."""
        groups: list[tuple[Case, ...]] = []
        for case in cases:
            for index, group in enumerate([*groups, ()]):
                if not self.under_test.refusal(self.model(*group, case).spec, **settings):
                    groups[index : index + 1] = [(*group, case)]
                    break
        return [self.model(*group) for group in groups]

    def shared_runs(
        self, every: Sequence[Case], cases: Sequence[Case], **settings: Any
    ) -> Iterator[tuple[WorkerDriver, list[Seq]]]:
        """Results for those of these cases that the platform takes.

        One run of `every` case serves many checks. But an error or a NaN ruins all its columns,
        and then each case runs alone, so that only the one that causes it fails.
        """
        key = *every, *settings.items()
        if key not in self._shared and not self.isolate_cases:
            self._shared[key] = None
            with suppress(Exception):
                driver = self.start(self.models(every, **settings)[0], **settings)
                seqs = prefill_and_decode(driver)
                if all(np.isfinite(row).all() for seq in seqs for row in seq.logits.values()):
                    self._shared[key] = driver, seqs
        if (shared := self._shared.get(key)) and set(cases) & set(shared[0].model.cases):
            yield shared
        for case in cases:
            if not (shared and case in shared[0].model.cases) and self.models([case], **settings):
                with failure_note(f"The model has one case: {case.name}."):
                    driver = self.start(self.model(case), **settings)
                    seqs = prefill_and_decode(driver)
                yield driver, seqs

    def run_cases(
        self,
        scenario: Scenario,
        needed: Sequence[Case],
        optional: Sequence[Case] = (),
        min_tolerance: float = 0,
        **settings: Any,
    ) -> None:
        """Runs the scenario on these cases, and compares the logits with the reference's.

        An optional case has an unusual shape or another feature, and is left out if refused.
        """
        for model in self.models([*needed, *optional], **settings):
            driver = self.start(model, **settings)
            assert_correct(driver, scenario(driver), min_tolerance=min_tolerance)
            driver.require_warm()
        if refused := self.refusals(needed, **settings):
            raise Skipped(f"the platform refuses: {refused}")

    def refusals(self, cases: Iterable[Case], **settings: Any) -> str:
        """Which of these cases the platform refuses, and why. Empty if none."""
        why = {c.name: self.under_test.refusal(self.model(c).spec, **settings) for c in cases}
        return "; ".join(f"{name} ({reason})" for name, reason in why.items() if reason)

    def locate(self, suspect: str) -> Location:
        """The plugin's code for a role and a method, as in `attention.attend`."""
        role, method = suspect.split(".")
        components = {**self._components, "platform": self.under_test.platform}
        if role == "sampler":
            held = vars(components["worker"]).values() if "worker" in components else ()
            sampler = sdk.Sampler, sdk.NumpySampler
            components[role] = next(
                (x for x in held if isinstance(x, sampler)), components.get("worker")
            )
        factory = f"create_{role if role in ('attention', 'compiler') else 'worker'}"
        found = location_of(components[role], method) if components.get(role) else None
        return found or location_of(self.under_test.platform, factory) or Location()
