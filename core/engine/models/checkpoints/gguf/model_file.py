"""A GGUF model, in one file or split into parts, with checked access to its metadata."""

from collections.abc import Sequence
from typing import Any

from engine._errors import ModelError
from engine.models.checkpoints.gguf.blocks import check_type, read_floats
from engine.models.checkpoints.gguf.header import Header, StoredTensor

ARCHITECTURES = (
    "llama",
    "mistral3",
    "qwen2",
    "qwen3",
    "qwen3moe",
    "qwen35",
    "qwen35moe",
    "gemma3",
    "phi3",
    "gpt-oss",
)
_LARGEST_SIZE = 1 << 24


def check_implemented(header: Header) -> None:
    """Checks the architecture and the tensor types, from the first part's header alone."""
    if (kind := header.get("general.type", "model")) != "model":
        raise ModelError(
            f"{header.name} is of the type {kind!r:.40}, and not a model. Name the model's file."
        )
    if (architecture := header.get("general.architecture")) not in ARCHITECTURES:
        raise ModelError(
            f"{header.name} has the architecture {architecture!r:.40}, which is not implemented "
            f"for GGUF. Use the model's safetensors, or one of: {', '.join(ARCHITECTURES)}."
        )
    for tensor in header.tensors:
        check_type(tensor, header.name)
        if tensor.name.endswith(".scale"):
            raise ModelError(
                f"{header.name} has scales beside its matrices, as NVFP4 and FP8 do, which is not "
                "implemented for GGUF. Use another quantization, such as Q4_K_M."
            )


class ModelFile:
    def __init__(self, parts: Sequence[Header], only_headers: bool = False) -> None:
        """With `only_headers`, the files end after those, and every `vector` is ones."""
        self._only_headers = only_headers
        self.header = first = parts[0]
        check_implemented(first)
        self.architecture: str = first.get("general.architecture")
        if (count := first.get("split.count") or 1) != len(parts):
            raise ModelError(
                f"{first.name} is one of {count!r:.20} parts. Keep them in one folder, with their "
                "names, which end as in -00001-of-00003.gguf."
            )
        self.tensors: dict[str, StoredTensor] = {}
        for number, part in enumerate(parts):
            if not only_headers:
                part.check_complete()
            if part.get("split.no", 0) != number:
                raise part.damaged(f"it is not part {number + 1}")
            for tensor in part.tensors:
                check_type(tensor, part.name)
                if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise part.damaged(f"{tensor.name} is there twice")
        if first.get("split.tensors.count", len(self.tensors)) != len(self.tensors):
            raise first.damaged("its parts do not belong together")

    def get(self, key: str, default: Any = None) -> Any:
        """One of the architecture's own keys, such as `block_count`."""
        return self.header.get(f"{self.architecture}.{key}", default)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key) or default
        if isinstance(value, list):
            raise ModelError(
                f"{self.header.name} has one {key} for each layer, which is not implemented. "
                "Use another model."
            )
        if type(value) is not int or not 0 < value <= _LARGEST_SIZE:
            raise self.header.damaged(f"its {key} is {value!r:.40}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 0 < value < float("inf"):
            raise self.header.damaged(f"its {key} is {value!r:.40}")
        return float(value)

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise self.header.damaged(f"it lacks {name}")
        return self.tensors[name]

    def vector(self, name: str, size: int) -> list[float]:
        if (tensor := self.tensor(name)).shape != (size,):
            raise self.header.damaged(f"it has {name} as {list(tensor.shape)}, not [{size}]")
        if self._only_headers:
            return [1.0] * size
        return list(read_floats(tensor, 0, 1)[0].tolist())
