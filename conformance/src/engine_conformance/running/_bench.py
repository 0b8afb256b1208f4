"""What the checks of one process share: the platform, the loaded worker, and how to judge it."""

import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from engine.contract import Feature, Unsupported
from engine_conformance.running._batches import Text
from engine_conformance.running._patches import Snapshot
from engine_conformance.running._rig import Rig
from engine_conformance.running._subject import Subject, place_of
from engine_conformance.running._synthetic import Part, Synthetic
from engine_conformance.running._verdicts import Failed, Place, Skipped

TOLERANCE = {"float32": 2e-4, "float16": 1e-2, "bfloat16": 6e-2}
"""An error may be this share of 1 plus the value's size: several roundings of that dtype."""


class Bench:
    def __init__(self, subject: Subject, folder: Path, careful: bool = False) -> None:
        self.subject, self.folder = subject, folder
        self.careful = careful
        """Set once a model of many parts has failed as a whole, so that each is loaded alone."""
        self.snapshot = Snapshot()
        self.survey: tuple[Rig, list[Text]] | None = None
        self._made: dict[str, Any] = {}
        self._loaded: tuple[object, Rig] | None = None

    def unstarted(self, model: Synthetic, cache_dir: Path | None = None, **settings: Any) -> Rig:
        """A worker that is the only one alive, as it would be under core."""
        self.close()
        cache_dir = cache_dir or Path(tempfile.mkdtemp(dir=self.folder), "cache")
        config = self.subject.worker_config(model.spec, cache_dir, **settings)
        return Rig(self.subject, model, config, self._made)

    def rig(self, model: Synthetic, num_blocks: int | None = None, **settings: Any) -> Rig:
        """A started worker with all blocks free. The last one is kept if it is the same."""
        key = model, num_blocks, settings
        if self._loaded is None or self._loaded[0] != key:
            rig = self.unstarted(model, **settings)
            rig.num_blocks = num_blocks or rig.num_blocks
            self._loaded = None, rig
            rig.start()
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

    def need(self, feature: Feature) -> None:
        if feature not in self.subject.capabilities().features:
            raise Skipped(f"the platform does not declare Feature.{feature.name}")

    def models(self, parts: Iterable[Part], **settings: Any) -> list[Synthetic]:
        """The parts that the platform takes, in as few models as it lets them share."""
        groups: list[tuple[Part, ...]] = []
        for part in parts:
            for index, group in enumerate([*groups, ()]):
                spec = Synthetic((*group, part)).spec
                with suppress(Unsupported):
                    if spec.requires <= self.subject.capabilities(spec, **settings).features:
                        groups[index : index + 1] = [(*group, part)]
                        break
        return list(map(Synthetic, groups))

    def place(self, blamed: str) -> Place:
        """The plugin's code for a role and a method, as in `attention.attend`."""
        role, method = blamed.split(".")
        made = {**self._made, "platform": self.subject.platform}
        if role == "sampler":
            held = vars(made["worker"]).values() if "worker" in made else ()
            sampler = sys.modules["engine.sdk"].Sampler
            made[role] = next((x for x in held if isinstance(x, sampler)), made.get("worker"))
        factory = f"create_{role if role in ('attention', 'compiler') else 'worker'}"
        found = place_of(made[role], method) if made.get(role) else None
        return found or place_of(self.subject.platform, factory) or Place()


def judge(rig: Rig, texts: Sequence[Text], parts: Sequence[Part] = (), setting: str = "") -> None:
    """Every logit that the worker gave, in the columns of these parts or of all, is right."""
    tolerance, wrong = TOLERANCE[rig.config.dtype], {}
    for text in texts:
        positions = sorted(text.logits)
        expected = rig.model.expected(text.tokens)[positions]
        found = np.stack([text.logits[position] for position in positions])
        near = np.abs(found - expected) <= tolerance * (1 + np.abs(expected))
        for part in parts or rig.model.parts:
            columns = rig.model.columns[part.name]
            if part.name not in wrong and not near[:, columns].all():
                row, column = np.argwhere(~near[:, columns])[0]
                at = row, columns.start + column
                wrong[part.name] = (
                    f"{part.name}: {found[at]:.5g} for {expected[at]:.5g}, first at position "
                    f"{positions[row]} of {len(text.tokens)} tokens, column {column}"
                )
    if wrong:
        raise Failed(
            f"the float32 reference's values, to {tolerance:g} in {rig.config.dtype}{setting}",
            "\n".join(wrong.values()),
        )


def exercise(rig: Rig) -> list[Text]:
    """Two prompts, and decode steps that take the longer one into a new block."""
    texts = [rig.text(rig.block_size * -(-32 // rig.block_size) + 2), rig.text(8)]
    rig.generate(texts, decodes=3)
    return texts
