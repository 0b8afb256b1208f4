"""The files that hold a model's weights: safetensors, or torch's own `.bin`."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from engine._errors import ModelError
from engine.contract import Weight
from engine.models.checkpoints.repository import DownloadError, Repository
from engine.models.memory import is_out_of_memory

if TYPE_CHECKING:
    import torch

_SAFETENSORS, _BIN = "model.safetensors", "pytorch_model.bin"
# Pages of a mapped file count as used until it is unmapped, so it is mapped afresh this often.
_MAPPED_BYTES = 32 << 20


def weight_files(repository: Repository) -> list[Path]:
    """Downloads them if need be."""
    failures: list[DownloadError] = []
    for name in (_SAFETENSORS,) if repository.safetensors_only else (_SAFETENSORS, _BIN):
        for filename in (name, f"{name}.index.json"):
            try:
                path = repository.find(filename)
            except DownloadError as failure:
                failures.append(failure)  # With the hub down, the cache may hold another form.
                continue
            if path is not None:
                return [path] if filename == name else _shards(repository, filename)
    if failures:
        raise failures[0]
    other = "" if repository.safetensors_only else f" nor {_BIN}"
    raise ModelError(
        f"{repository.name} has neither {_SAFETENSORS}{other} nor an index that lists shards. "
        "Download the weights, or run on random ones with --load-format dummy."
    )


def weights_in(path: Path) -> list[Weight]:
    try:
        file = _Safetensors(path) if path.suffix == ".safetensors" else _Pickled(path)
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is damaged, or holds objects other than tensors, which could run code. "
            "Download it again, or convert it to safetensors."
        ) from error
    except (SafetensorError, OSError, RuntimeError, EOFError) as error:
        if is_out_of_memory(error):
            raise
        detail = " ".join(str(error).split())[:120]
        raise ModelError(
            f"{path} is truncated or damaged ({detail}). Download or copy it again."
        ) from error
    return [
        Weight(name=name, shape=shape, read=partial(file.read, name))
        for name, shape in file.shapes.items()
    ]


def _shards(repository: Repository, index_name: str) -> list[Path]:
    shards = (repository.read_json(index_name) or {}).get("weight_map")
    names = list(shards.values()) if isinstance(shards, dict) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ModelError(
            f"The {index_name} of {repository.name} needs a weight_map that gives a file's name "
            "for each tensor. Download or copy it again."
        )
    return [_shard(repository, name, index_name) for name in sorted(set(names))]


def _shard(repository: Repository, name: str, index_name: str) -> Path:
    if (path := repository.find(name)) is None:
        raise ModelError(
            f"{repository.name} lacks {name}, which {index_name} lists. Download or copy it again."
        )
    return path


class _Safetensors:
    """Keeps the file open between reads, since opening parses a header of thousands of tensors."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with safe_open(path, "pt") as file:
            names = file.keys()
            self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
        self._file: Any = None
        self._bytes_read = 0

    def read(self, name: str) -> torch.Tensor:
        if self._file is None:
            self._file, self._bytes_read = safe_open(self._path, "pt"), 0
        tensor: torch.Tensor = self._file.get_tensor(name)
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _MAPPED_BYTES:
            self._file = None
        return tensor


class _Pickled:
    """A file of `torch.save`. One from before torch 1.6 cannot be mapped, and is held whole."""

    def __init__(self, path: Path) -> None:
        self._path, self._mappable = path, zipfile.is_zipfile(path)
        self._tensors = self._open()
        self._bytes_read = 0
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    def read(self, name: str) -> torch.Tensor:
        tensor = self._tensors[name]
        self._bytes_read += tensor.nbytes
        if self._mappable and self._bytes_read > _MAPPED_BYTES:
            self._tensors, self._bytes_read = self._open(), 0
        return tensor

    def _open(self) -> dict[str, torch.Tensor]:
        import torch

        content = torch.load(self._path, "cpu", weights_only=True, mmap=self._mappable)
        if not isinstance(content, Mapping):
            raise pickle.UnpicklingError
        return {name: item.detach() for name, item in content.items() if torch.is_tensor(item)}
