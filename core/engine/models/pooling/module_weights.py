"""The weights of a sentence-transformers module. Only a `.bin` file needs torch."""

import zlib
from pathlib import Path

import numpy as np
import safetensors

from engine._errors import ModelError
from engine.models.checkpoints.repository import Repository
from engine.models.pooling.pooler import Vectors

_DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16}


class ModuleWeights:
    def __init__(self, repository: Repository | None, folder: str) -> None:
        self._repository, self._folder = repository, folder
        self._tensors = _read(repository, folder) if repository else {}

    def take(self, name: str, *shape: int) -> Vectors:
        if self._repository is None:
            generator = np.random.default_rng(zlib.crc32(f"{self._folder}/{name}".encode()))
            return generator.uniform(-0.02, 0.02, shape).astype(np.float32)
        if (tensor := self._tensors.get(name)) is None or tensor.shape != shape:
            raise ModelError(
                f"The weights in {self._folder} of {self._repository.name} lack {name} as "
                f"{list(shape)}, which its config.json calls for. Download or save the model again."
            )
        return tensor


def _read(repository: Repository, folder: str) -> dict[str, Vectors]:
    path = repository.find(f"{folder}/model.safetensors")
    if path is None and not repository.safetensors_only:
        path = repository.find(f"{folder}/pytorch_model.bin")
    if path is None:
        other = "" if repository.safetensors_only else " or pytorch_model.bin"
        raise ModelError(
            f"{repository.name} has no model.safetensors{other} in {folder}. "
            "Download or save the model again."
        )
    try:
        return _read_pickle(path) if path.suffix == ".bin" else _read_safetensors(path)
    except Exception as error:  # A damaged file surfaces as any type of error.
        detail = " ".join(str(error).split())[:200]
        raise ModelError(
            f"Cannot read {path} ({type(error).__name__}: {detail}). Download or save it again."
        ) from error


def _read_safetensors(path: Path) -> dict[str, Vectors]:
    tensors = {}
    for name, stored in safetensors.deserialize(path.read_bytes()):
        if stored["dtype"] == "BF16":  # The upper half of a float32.
            values = (np.frombuffer(stored["data"], np.uint16).astype(np.uint32) << 16).view("f4")
        else:
            values = np.frombuffer(stored["data"], _DTYPES[stored["dtype"]])
        tensors[name] = values.astype(np.float32).reshape(stored["shape"])
    return tensors


def _read_pickle(path: Path) -> dict[str, Vectors]:
    import torch

    tensors = torch.load(path, map_location="cpu", weights_only=True)
    return {name: tensor.detach().float().numpy() for name, tensor in tensors.items()}
