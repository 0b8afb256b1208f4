"""Weights by name, checked against the model's shapes and read only when asked for."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from tqdm.auto import tqdm

from engine._errors import ModelError
from engine.contract import Weight
from engine.models.repository import Repository

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
# Buffers that older checkpoints saved, and that are computed here.
_COMPUTED = ("rotary_emb.inv_freq",)


class Checkpoint(Protocol):
    fingerprint: str

    def loading(self) -> AbstractContextManager[None]:
        """Surrounds the calls below. It shows progress, and fails if a tensor is left over."""

    def take(self, name: str, *shape: int) -> Weight: ...

    def discard(self, name: str) -> None:
        """Note that the model has no use for this tensor, if it is there."""


class SafetensorsCheckpoint:
    def __init__(self, repository: Repository) -> None:
        self._name = repository.name
        self._tensors: dict[str, tuple[Path, tuple[int, ...]]] = {}
        files = _weight_files(repository)
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118  (it is no mapping)
                        self._tensors[name] = path, tuple(file.get_slice(name).get_shape())
            except (SafetensorError, OSError) as error:
                raise ModelError(
                    f"{path} is truncated or damaged ({error}). Download or copy it again."
                ) from error
        stats = {str(path.resolve()): path.stat() for path in files}
        self.fingerprint = repr([(path, s.st_size, s.st_ctime_ns) for path, s in stats.items()])

    @contextmanager
    def loading(self) -> Iterator[None]:
        self._untaken = {name for name in self._tensors if not name.endswith(_COMPUTED)}
        with tqdm(total=len(self._untaken), desc="Loading", unit="tensor") as self._progress:
            yield
        if self._untaken:
            raise self._mismatch(
                f"have {len(self._untaken)} tensors that the model has no place for, "
                f"such as {min(self._untaken)}"
            )

    def take(self, name: str, *shape: int) -> Weight:
        if name not in self._tensors:
            raise self._mismatch(f"lack {name}")
        path, stored_shape = self._tensors[name]
        if stored_shape != shape:
            raise self._mismatch(f"have {name} as {list(stored_shape)}, not {list(shape)}")
        self.discard(name)

        def read() -> torch.Tensor:
            # Opened for each tensor, so that the pages it touched are dropped along with it.
            with safe_open(path, "pt") as file:
                tensor: torch.Tensor = file.get_tensor(name)
            return tensor

        return Weight(name=name, shape=shape, read=read)

    def discard(self, name: str) -> None:
        if name in self._untaken:
            self._untaken.remove(name)
            self._progress.update()

    def _mismatch(self, problem: str) -> ModelError:
        return ModelError(
            f"The weights of {self._name} {problem}. "
            "Check that config.json and the weight files come from the same model."
        )


class DummyCheckpoint:
    """Random weights of any name, the same on every run and rank."""

    fingerprint = "dummy"

    def loading(self) -> AbstractContextManager[None]:
        return nullcontext()

    def take(self, name: str, *shape: int) -> Weight:
        def read() -> torch.Tensor:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            values = torch.empty(shape, dtype=torch.bfloat16)
            values.uniform_(-0.02, 0.02, generator=generator)
            return values + 1 if name.endswith("norm.weight") else values

        return Weight(name=name, shape=shape, read=read)

    def discard(self, name: str) -> None:
        pass


def concatenated(parts: Sequence[Weight]) -> Weight:
    """The parts one after another along their first axis, as for a fused projection."""
    return Weight(
        name="+".join(part.name for part in parts),
        shape=(sum(part.shape[0] for part in parts), *parts[0].shape[1:]),
        read=lambda: torch.cat([part.read() for part in parts]),
    )


def _weight_files(repository: Repository) -> list[Path]:
    if (single := repository.find(_SINGLE)) is not None:
        return [single]
    index = repository.read_json(_INDEX)
    if index is None or not isinstance(index.get("weight_map"), dict):
        raise ModelError(
            f"{repository.name} has neither {_SINGLE} nor a {_INDEX} that lists its shards. "
            "Download the weights, or run on random ones with --load-format dummy."
        )
    files = []
    for shard in sorted(set(index["weight_map"].values())):
        if (path := repository.find(shard)) is None:
            raise ModelError(
                f"{repository.name} lacks {shard}, which {_INDEX} lists. Download or copy it again."
            )
        files.append(path)
    return files
