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
from engine_conformance._running._batches import Text
from engine_conformance._running._judging import exercise
from engine_conformance._running._patches import Snapshot
from engine_conformance._running._rig import Rig
from engine_conformance._running._subject import Subject, place_of
from engine_conformance._running._synthetic import Part, Synthetic
from engine_conformance._running._verdicts import Place, Skipped, noting
from engine_conformance._shapes import Shapes

_PATIENCE = 60
"""Seconds for the result of a step of a tiny model."""


class Bench:
    def __init__(
        self, subject: Subject, folder: Path, careful: bool = False, time_limit: float = 600
    ) -> None:
        self.subject, self.folder, self.time_limit = subject, folder, time_limit
        self.careful = careful
        """Set once a model of many parts has crashed its process, so that each is loaded alone."""
        self.snapshot = Snapshot()
        self._shared: dict[object, tuple[Rig, list[Text]] | None] = {}
        self._made: dict[str, Any] = {}
        self._loaded: tuple[object, Rig] | None = None

    def unstarted(self, model: Synthetic, cache_dir: Path | None = None, **settings: Any) -> Rig:
        """A worker that is the only one alive, as it would be under core."""
        self.close()
        cache_dir = cache_dir or Path(tempfile.mkdtemp(dir=self.folder), "cache")
        config = self.subject.worker_config(model.spec, cache_dir, **settings)
        return Rig(self.subject, model, config, self._made, min(_PATIENCE, self.time_limit / 2))

    def loaded(self, model: Synthetic, **settings: Any) -> tuple[Rig, CacheBudget]:
        """A worker that has its weights. The caller sizes its cache, and calls `allocate`."""
        rig = self.unstarted(model, **settings)
        self._loaded = None, rig
        return rig, rig.load()

    def rig(self, model: Synthetic, num_blocks: int | None = None, **settings: Any) -> Rig:
        """A started worker with all blocks free. The last one is kept if it is the same."""
        key = model, num_blocks, settings
        if self._loaded is None or self._loaded[0] != key:
            rig, _ = self.loaded(model, **settings)
            rig.num_blocks = num_blocks or rig.num_blocks
            rig.allocate()
            self._loaded = key, rig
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
        # Its limit on recompiles is meant for one model in a process.
        if dynamo := sys.modules.get("torch._dynamo"):
            dynamo.reset()

    def long_limits(self) -> dict[str, Any]:
        """Settings with a context that is longer than the tiles that kernels work in."""
        size = self.subject.capabilities().block_size
        return self.subject.limits(
            max_model_len=max(256, 4 * size),
            max_num_seqs=4,
            max_num_batched_tokens=max(128, 2 * size),
        )

    @property
    def shapes(self) -> Shapes:
        return self.subject.shapes

    def model(self, *parts: Part, **fields: Any) -> Synthetic:
        return Synthetic(parts, self.shapes, **fields)

    def need(self, feature: Feature) -> None:
        if feature not in self.subject.capabilities().features:
            raise Skipped(f"the platform does not declare Feature.{feature.name}")

    def models(self, parts: Iterable[Part], **settings: Any) -> list[Synthetic]:
        """The parts that the platform takes, in as few models as it lets them share."""
        groups: list[tuple[Part, ...]] = []
        for part in parts:
            for index, group in enumerate([*groups, ()]):
                if not self.subject.refusal(self.model(*group, part).spec, **settings):
                    groups[index : index + 1] = [(*group, part)]
                    break
        return [self.model(*group) for group in groups]

    def exercised(
        self, every: Sequence[Part], parts: Sequence[Part], **settings: Any
    ) -> Iterator[tuple[Rig, list[Text]]]:
        """Results for those of these parts that the platform takes.

        One run of `every` part serves many checks. But an error or a NaN spoils all its columns,
        and then each part runs alone, so that only the one that causes it fails.
        """
        key = *every, *settings.items()
        if key not in self._shared and not self.careful:
            self._shared[key] = None
            with suppress(Exception):
                rig = self.rig(self.models(every, **settings)[0], **settings)
                texts = exercise(rig)
                if all(np.isfinite(row).all() for text in texts for row in text.logits.values()):
                    self._shared[key] = rig, texts
        if (shared := self._shared.get(key)) and set(parts) & set(shared[0].model.parts):
            yield shared
        for part in parts:
            if not (shared and part in shared[0].model.parts) and self.models([part], **settings):
                with noting(f"The model has one part: {part.name}."):
                    rig = self.rig(self.model(part), **settings)
                    texts = exercise(rig)
                yield rig, texts

    def refusals(self, parts: Iterable[Part], **settings: Any) -> str:
        """Which of these parts the platform refuses, and why. Empty if none."""
        why = {p.name: self.subject.refusal(self.model(p).spec, **settings) for p in parts}
        return "; ".join(f"{name} ({reason})" for name, reason in why.items() if reason)

    def place(self, blamed: str) -> Place:
        """The plugin's code for a role and a method, as in `attention.attend`."""
        role, method = blamed.split(".")
        made = {**self._made, "platform": self.subject.platform}
        if role == "sampler":
            held = vars(made["worker"]).values() if "worker" in made else ()
            sampler = sdk.Sampler, sdk.NumpySampler
            made[role] = next((x for x in held if isinstance(x, sampler)), made.get("worker"))
        factory = f"create_{role if role in ('attention', 'compiler') else 'worker'}"
        found = place_of(made[role], method) if made.get(role) else None
        return found or place_of(self.subject.platform, factory) or Place()
