"""Reads the weights one at a time, and writes them as the kernels want them."""

from typing import IO, Any

import numpy as np
import torch
from tqdm.auto import tqdm

from engine.contract import EngineError, WorkerConfig
from engine_native import _kernels
from engine_native._graph import Parameter, Role
from engine_native._program import kernel_layout

_INT4_GROUP = 32
# Activations share a scale for 64 columns where the weights' groups allow it.
_INT8_PADDING = 64
_CACHE_LINE = 64
# A vocabulary is packed in slices, so that it is never in memory twice.
_SLICE_ROWS = 4096
_FLOAT_TYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}


class Packer:
    def __init__(self, config: WorkerConfig, backend: _kernels.Backend) -> None:
        self._config, self._backend = config, backend

    def write(self, parameters: list[Parameter], file: IO[bytes]) -> list[dict[str, Any]]:
        """Returns each one's place in the file, and its layout."""
        return [
            self._write(parameter, file)
            for parameter in tqdm(parameters, desc="Packing", unit="tensor", delay=1)
        ]

    def _write(self, parameter: Parameter, file: IO[bytes]) -> dict[str, Any]:
        file.write(bytes(-file.tell() % _CACHE_LINE))
        start, values = file.tell(), parameter.weight.read()
        if parameter.role is Role.FLOATS:
            file.write(values.float().contiguous().numpy().data)
            return {"start": start, "end": file.tell()}

        if values.dtype not in _FLOAT_TYPES:
            values = values.float()
        layout = self._layout(parameter, _FLOAT_TYPES[values.dtype])
        narrows = layout["type"] == "float16" and values.dtype != torch.float16
        matrices = values.reshape(-1, *values.shape[-2:])
        for matrix in matrices:
            for rows in matrix.split(_SLICE_ROWS):
                if narrows and not layout["integer_bits"] and rows.half().isinf().any():
                    raise EngineError(
                        f"{parameter.weight.name} overflows float16. Use --dtype float32."
                    )
                self._write_rows(rows.contiguous(), layout, file)
        return {"start": start, "end": file.tell(), "layout": layout, "count": len(matrices)}

    def _write_rows(self, rows: torch.Tensor, whole: dict[str, Any], file: IO[bytes]) -> None:
        layout = kernel_layout({**whole, "rows": len(rows)})
        packed = np.zeros(layout.bytes, np.uint8)
        source_type = _kernels.FloatType[_FLOAT_TYPES[rows.dtype]]
        # As bytes, since numpy has no bfloat16.
        self._backend.pack(rows.view(torch.uint8).numpy(), source_type, layout, packed)
        file.write(packed.data)

    def _layout(self, parameter: Parameter, stored: str) -> dict[str, Any]:
        rows, columns = parameter.weight.shape[-2:]
        quantization = self._config.quantization
        if quantization is None:
            # 16-bit weights stay as they are at any dtype: the kernels widen them without loss.
            kind, bits = self._config.dtype if stored == "float32" else stored, 0
            group = _kernels.CHUNK
        elif quantization == "int8" or parameter.role is Role.SENSITIVE_MATRIX:
            kind, bits, group = "float32", 8, columns + -columns % _INT8_PADDING
        else:
            kind, bits, group = "float16", 4, _INT4_GROUP
        return {
            "rows": rows,
            "columns": columns,
            "panel_rows": self._backend.panel_rows,
            "type": kind,
            "integer_bits": bits,
            "group": group,
            "zero_points": False,
        }
