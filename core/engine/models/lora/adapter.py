"""An adapter's files, and what they change in a model. Safetensors are read without torch."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from engine._errors import ModelError
from engine.models.checkpoints.quantized.tensors import RawTensor, raw_tensors
from engine.models.checkpoints.repository import DownloadError, Repository
from engine.models.checkpoints.weight_files import weights_in
from engine.models.lora.config import (
    CONFIG_FILE,
    MERGE_WITH_PEFT,
    AdapterConfig,
    parse_adapter_config,
)
from engine.models.lora.names import parse_tensor_name

Floats = NDArray[np.float32]

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_GATHER = "Save it again, with its weights gathered from all of the trainer's ranks."


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """Refers to the files and holds no weights, since it is pickled for the workers."""

    name: str
    repository: Repository
    config: AdapterConfig
    digest: bytes
    """A hash of its config and its weights."""

    @property
    def path(self) -> str:
        return self.repository.name

    def changes(self) -> dict[str, "Change"]:
        """By the name of the model's tensor, as transformers has it."""
        found: dict[str, dict[str, AdapterTensor]] = defaultdict(dict)
        for stored in _tensors(_weight_file(self.repository)):
            tensor, role = parse_tensor_name(stored.name)
            if role is None or role in found[tensor]:
                raise self.error(
                    f"has the tensor {stored.name:.200}, which is not part of plain LoRA",
                    MERGE_WITH_PEFT,
                )
            found[tensor][role] = stored
        if not found:
            raise self.error("has no tensors", _GATHER)
        return {tensor: self._change(tensor, roles) for tensor, roles in found.items()}

    def check_unchanged(self) -> None:
        if _digest(self.repository) != self.digest:
            raise self.error("has changed on disk since it was loaded", "Load it again.")

    def error(self, problem: str, remedy: str) -> ModelError:
        return ModelError(f"The adapter {self.name} {problem}. {remedy}")

    def _change(self, tensor: str, roles: dict[str, "AdapterTensor"]) -> "Change":
        frozen, trained = roles.pop("base_layer", None), roles.pop("full", None)
        if not roles:
            return Change(None, trained or frozen, trained is None)
        module, kind = tensor.removesuffix(".weight"), min(roles).removesuffix("A")
        if roles.keys() != {f"{kind}A", f"{kind}B"}:
            raise self.error(f"has only one of its two matrices for {module}", "Save it again.")
        a, b, rank = roles[f"{kind}A"], roles[f"{kind}B"], self.config.rank_of(module)
        if 0 in a.shape + b.shape:  # As DeepSpeed and FSDP leave them.
            raise self.error(f"has empty tensors for {module}", _GATHER)
        if len(a.shape) != 2 or len(b.shape) != 2:
            raise self.error(
                f"has tensors for {module} that are not matrices, such as {list(a.shape)}",
                f"LoRA on convolutions is not implemented. {MERGE_WITH_PEFT}",
            )
        if not 0 < rank == a.shape[0] == b.shape[1]:
            raise self.error(
                f"has matrices of {list(a.shape)} and {list(b.shape)} for {module}, whose rank is "
                f"{rank} in {CONFIG_FILE}",
                "Check that the two files were saved together.",
            )
        update = LowRank(a, b, self.config.scale_of(module), is_embedding=kind != "lora_")
        return Change(update, trained or frozen, trained is None)


class AdapterTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    read: Callable[[], Floats]


class LowRank(NamedTuple):
    """Adds `scale * b @ a` to an `[out, in]` matrix. An embedding is stored as `[in, out]`."""

    a: AdapterTensor
    b: AdapterTensor
    scale: float
    is_embedding: bool

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.b.shape[0], self.a.shape[1]


class Change(NamedTuple):
    """What an adapter does to one tensor."""

    update: LowRank | None
    full: AdapterTensor | None
    """A full tensor that replaces the model's, as from `modules_to_save`."""
    in_place: bool
    """PEFT loads `full` into the model's own tensor, and so into any that is tied to it."""


def find_adapter(name: str, repository: Repository) -> Adapter:
    """Downloads it if need be."""
    repository = repository.pinned(CONFIG_FILE)
    if (settings := repository.read_json(CONFIG_FILE)) is None:
        raise ModelError(
            f"Cannot find the adapter {repository.name!r:.200}: no folder, and no repository on "
            f"the hub, of that name has an {CONFIG_FILE}. Name the folder that PEFT saved."
        )
    config = parse_adapter_config(settings, name)
    return Adapter(name=name, repository=repository, config=config, digest=_digest(repository))


def file_stamps(folder: str) -> list[tuple[int, int]]:
    """Sizes and change times of a local adapter's files, to notice when it changes."""
    paths = (Path(folder, name) for name in (CONFIG_FILE, *_WEIGHT_FILES))
    return [(s.st_size, s.st_ctime_ns) for s in (path.stat() for path in paths if path.is_file())]


def _digest(repository: Repository) -> bytes:
    digest = hashlib.sha256(repr(repository.read_json(CONFIG_FILE)).encode())
    path = _weight_file(repository)
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: digest).digest()
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}. Check the file.") from error


def _weight_file(repository: Repository) -> Path:
    failure = None
    for name in _WEIGHT_FILES[:1] if repository.safetensors_only else _WEIGHT_FILES:
        try:
            if path := repository.find(name):
                return path
        except DownloadError as error:
            failure = failure or error  # With the hub down, the cache may hold the other form.
    raise failure or ModelError(
        f"The adapter {repository.name} lacks {_WEIGHT_FILES[0]}. Download or copy it again."
    )


def _tensors(path: Path) -> list[AdapterTensor]:
    if path.suffix == ".bin":
        return [AdapterTensor(item.name, item.shape, item.read_numpy) for item in weights_in(path)]
    try:
        with safe_open(path, "np"):
            tensors = raw_tensors(path)
    except (SafetensorError, OSError) as error:
        raise ModelError(
            f"{path} is truncated or damaged ({error!s:.120}). Download or copy it again."
        ) from error
    if other := next((t for t in tensors if t.dtype not in ("F32", "F16", "BF16")), None):
        raise ModelError(
            f"{path} has {other.name:.200} as {other.dtype}, which is not implemented for an "
            "adapter. Save it in float32, float16 or bfloat16."
        )
    return [AdapterTensor(item.name, item.shape, partial(_floats, item)) for item in tensors]


def _floats(tensor: RawTensor) -> Floats:
    return tensor.floats(tensor.mapped())
