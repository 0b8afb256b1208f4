"""A checkpoint with one adapter added to its weights as they are read. No plugin sees it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from engine.contract import Weight, WorkerConfig
from engine.models.checkpoints.checkpoint import Checkpoint
from engine.models.definition import Definition
from engine.models.lora.adapter import Adapter, AdapterTensor, Change, LowRank
from engine.models.lora.matching import OTHER_BASE, changes_by_key
from engine.models.lora.names import tensor_key

if TYPE_CHECKING:
    import torch

_CHUNK_VALUES = 1 << 22


def with_adapter(
    base: Checkpoint, definition: Definition, config: WorkerConfig | None
) -> Checkpoint:
    adapter = definition.adapter
    return MergedCheckpoint(base, adapter, definition, config) if adapter else base


class MergedCheckpoint:
    def __init__(
        self,
        base: Checkpoint,
        adapter: Adapter,
        definition: Definition,
        config: WorkerConfig | None,
    ) -> None:
        self.base, self.adapter, self._definition = base, adapter, definition
        self.fingerprint = base.fingerprint + adapter.digest.hex()
        self._dtype = config.dtype if config else "float32"
        features = config.model.requires if config else frozenset()
        self._changes = changes_by_key(adapter, definition, features)
        self._untaken = set(self._changes)
        self._ties: dict[str, str] = {}

    @contextmanager
    def loading(self, quiet: bool, unused: tuple[str, ...] = ()) -> Iterator[None]:
        self._untaken = set(self._changes)
        with self.base.loading(quiet, unused):
            yield
        self.adapter.check_unchanged()
        if self._untaken:
            name, _ = self._changes[min(self._untaken)]
            raise self.adapter.error(
                f"changes {len(self._untaken)} tensors that its base does not have, such as {name}",
                "It is for stacked experts, or for another head, or for another model: merge it "
                "with peft's merge_and_unload(), and serve the result.",
            )

    def __contains__(self, name: str) -> bool:
        return name in self.base or name in self._ties

    def changes(self, name: str) -> bool:
        return self._change(name) is not None

    def take(self, name: str, *shape: int) -> Weight:
        change, tied = self._change(name), self._ties.get(name)
        of_tied = self._change(tied) if tied else None
        full = change and change.full
        full = full or (of_tied.full if of_tied and of_tied.in_place else None)
        if full is None:
            weight = self.base.take(tied if tied and name not in self.base else name, *shape)
        else:
            self.base.discard(name)
            weight = self._replacement(name, full, shape)
        return self._updated(name, weight)

    def merged(self, name: str, weight: Weight) -> Weight:
        """Merges the adapter into a tensor that does not come from the base checkpoint."""
        if (change := self._change(name)) and change.full:
            weight = self._replacement(name, change.full, weight.shape)
        return self._updated(name, weight)

    def differ(self, name: str, other: str) -> bool:
        """An adapter unties tied tensors, since PEFT changes only the module that it targets."""
        if name == other or not (self.changes(name) or self.changes(other)):
            return self.base.differ(name, other)
        if not self.base.differ(name, other):
            self._ties |= {name: other, other: name}
        return True

    def discard(self, name: str) -> None:
        self.base.discard(name)

    def _key(self, name: str) -> str:
        return tensor_key(name, self._definition.aliases)

    def _change(self, name: str) -> Change | None:
        found = self._changes.get(self._key(name))
        return found[1] if found else None

    def _replacement(self, name: str, stored: AdapterTensor, shape: tuple[int, ...]) -> Weight:
        if stored.shape != shape:
            shapes = f"{list(stored.shape)}, not {list(shape)}"
            raise self.adapter.error(f"has {stored.name} as {shapes}", OTHER_BASE)

        def read() -> torch.Tensor:
            import torch

            return torch.from_numpy(stored.read())

        return Weight(name=name, shape=shape, read=read)

    def _updated(self, name: str, weight: Weight) -> Weight:
        self._untaken.discard(self._key(name))
        if (change := self._change(name)) is None or (update := change.update) is None:
            return weight
        inputs_first = update.is_embedding or self._definition.is_conv1d(name)
        shape = update.shape[::-1] if inputs_first else update.shape
        if shape != weight.shape:
            shapes = f"{list(shape)}, not {list(weight.shape)}"
            raise self.adapter.error(f"expects {name} to have the shape {shapes}", OTHER_BASE)
        return Weight(
            name=weight.name,
            shape=weight.shape,
            read=lambda: _sum(weight, update, inputs_first, self._dtype),
            role=weight.role,
        )


def _sum(weight: Weight, update: LowRank, inputs_first: bool, dtype: str) -> torch.Tensor:
    """Added in float32, some rows at a time, and rounded once to the activations' precision."""
    import torch

    a, b = (torch.from_numpy(matrix.read()) for matrix in (update.a, update.b))
    left, right = (a.T, b.T) if inputs_first else (b, a)
    stored, result = weight.read(), torch.empty(weight.shape, dtype=getattr(torch, dtype))
    step = max(1, _CHUNK_VALUES // weight.shape[1])
    for rows in (slice(start, start + step) for start in range(0, len(result), step)):
        result[rows] = torch.addmm(stored[rows].float(), left[rows], right, alpha=update.scale)
    return result
