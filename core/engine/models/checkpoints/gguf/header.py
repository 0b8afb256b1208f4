"""The header of a GGUF file, read by the `gguf` package within limits on what it may claim."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import NDArray

from engine._errors import ModelError

# Each is several times what the largest published model needs.
MAX_HEADER_BYTES = 64 << 20
_MAX_KEYS, _MAX_TENSORS, _MAX_ITEMS, _MAX_AXES = 1 << 12, 1 << 14, 1 << 21, 4
_LENGTH = struct.Struct("<Q")


class TruncatedError(ModelError):
    """The file ends before all that its header describes."""


@dataclass(frozen=True, kw_only=True)
class StoredTensor:
    path: Path
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    offset: int

    @property
    def row_bytes(self) -> int:
        block_values, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block_values * block_bytes

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def mapped(self, start: int, stop: int) -> NDArray[np.uint8]:
        """The bytes of these rows. Their pages are dropped along with the array."""
        offset, shape = self.offset + start * self.row_bytes, (stop - start, self.row_bytes)
        return np.asarray(np.memmap(self.path, np.uint8, "c", offset, shape))


class Header:
    def __init__(self, path: Path, name: str | None = None) -> None:
        """`name` is for messages. `check_complete` looks at the rest of the file."""
        self.path, self.name = path, name or str(path)
        try:
            with path.open("rb") as file:
                if file.read(4) != b"GGUF":
                    raise ModelError(
                        f"{self.name} is not a GGUF file. Download it again, or name the folder "
                        "of a model in Hugging Face's format."
                    )
            self._reader = _BoundedReader(path)
            self.tensors = [self._tensor(field) for field in self._reader.tensor_fields]
        except ModelError:
            raise
        except EOFError as error:
            raise self._truncated() from error
        except (OSError, ValueError, KeyError) as error:
            raise self.damaged(" ".join(str(error).split())[:120]) from error

    def __contains__(self, key: str) -> bool:
        return key in self._reader.fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._reader.fields)

    def get(self, key: str, default: Any = None) -> Any:
        if (field := self._reader.get_field(key)) is None:
            return default
        try:
            if field.types[0] != GGUFValueType.ARRAY:
                return field.contents()
            if field.types[1] != GGUFValueType.STRING:
                return field.parts[-1].tolist()
            raw = field.parts[-1].tobytes()
            return [raw[start:stop].decode() for start, stop in _strings(raw, field.parts[-2][0])]
        except UnicodeDecodeError as error:
            raise self.damaged(f"{key[:80]} is not UTF-8") from error

    def check_complete(self) -> None:
        size = self.path.stat().st_size
        if any(item.offset + item.rows * item.row_bytes > size for item in self.tensors):
            raise self._truncated()

    def damaged(self, detail: str) -> ModelError:
        return ModelError(f"{self.name} is damaged ({detail}). Download or copy it again.")

    def _truncated(self) -> TruncatedError:
        return TruncatedError(
            f"{self.name} is truncated, or its header is damaged. Download or copy it again."
        )

    def _tensor(self, field: ReaderField) -> StoredTensor:
        *_, sizes, (type_id,), (offset,) = field.parts
        name, shape = field.name[:200], tuple(reversed(sizes.tolist()))
        if type_id not in GGML_QUANT_SIZES:
            raise ModelError(
                f"{self.name} stores {name} in the GGML type number {type_id}, which is not "
                "implemented. Use another quantization, such as Q4_K_M."
            )
        type = GGMLQuantizationType(type_id)
        if not shape or 0 in shape or shape[-1] % GGML_QUANT_SIZES[type][0]:
            raise ValueError(f"{name} cannot be {list(shape)} in {type.name}")
        start = int(self._reader.data_offset) + int(offset)
        return StoredTensor(path=self.path, name=name, type=type, shape=shape, offset=start)


class _BoundedReader(GGUFReader):
    """`GGUFReader` trusts every count, and makes several arrays for each item of a list.

    That takes seconds for a vocabulary, and all memory for a damaged count.
    """

    tensor_fields: list[ReaderField]

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        end = offset + np.dtype(dtype).itemsize * int(count)
        _check_at_most(MAX_HEADER_BYTES, end, "bytes in its header")
        if end > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order == "S":
            raise ModelError("GGUF files in big-endian order are not implemented. Use another.")
        return super()._build_fields(offs, _check_at_most(_MAX_KEYS, count, "keys"))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        return super()._build_tensor_info(offs, _check_at_most(_MAX_TENSORS, count, "tensors"))

    def _get_tensor_info_field(self, orig_offs: int) -> ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        _check_at_most(_MAX_AXES, field.parts[2][0], "axes for a tensor")
        return field

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.tensor_fields = fields

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """A list's items come as one part, the last."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        length, start = self._get(orig_offs + 4, np.uint64), orig_offs + 12
        count = _check_at_most(_MAX_ITEMS, length[0], "items in a list")
        if item_type == GGUFValueType.STRING:
            rest = self.data[start:MAX_HEADER_BYTES].data
            size = max((stop for _, stop in _strings(rest, count)), default=0)
            items = self._get(start, np.uint8, size)
        else:
            items = self._get(start, self.gguf_scalar_to_np[item_type], count)
        return 12 + items.nbytes, [length, items], [1], [GGUFValueType.ARRAY, item_type]


def _strings(buffer: bytes | memoryview, count: int) -> Iterator[tuple[int, int]]:
    """Where each starts and stops."""
    stop = 0
    for _ in range(count):
        if (start := stop + _LENGTH.size) > len(buffer):
            raise EOFError
        stop = start + _LENGTH.unpack_from(buffer, stop)[0]
        yield start, stop


def _check_at_most(limit: int, claimed: int, what: str) -> int:
    if claimed > limit:
        raise ValueError(f"it claims {claimed:,} {what}")
    return int(claimed)
