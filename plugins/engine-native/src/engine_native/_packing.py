"""Reads the weights one at a time, and writes them in the kernels' layout."""

from typing import IO, Any

import numpy as np
import torch
from tqdm.auto import tqdm

from engine.contract import EngineError, WorkerConfig
from engine_native import _kernels, _quantized
from engine_native._estimate import INT4_GROUP
from engine_native._graph import Parameter, Role
from engine_native._layouts import Layout, describe_matrices, kernel_layout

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
        """Returns each one's offsets in the file, and its layout."""
        return [
            self._write(parameter, file)
            for parameter in tqdm(parameters, desc="Packing", unit="tensor", delay=1, disable=None)
        ]

    def _write(self, parameter: Parameter, file: IO[bytes]) -> dict[str, Any]:
        file.write(bytes(-file.tell() % _CACHE_LINE))
        start, weight = file.tell(), parameter.weight
        if parameter.role is Role.FLOATS:
            file.write(weight.read().float().contiguous().numpy().data)
            return {"start": start, "end": file.tell()}

        as_stored = self._keeps_stored_form(parameter)
        if weight.packed and as_stored:
            rows, columns = weight.shape[-2:]
            matrices = [
                [_quantized.write_part(part, columns, self._backend, file) for part in parts]
                for parts in _quantized.parts_of_matrices(weight.packed, rows)
            ]
        else:
            matrices = self._write_floats(parameter, file)
        kind = {"is_stack": len(weight.shape) == 3, "as_stored": as_stored}
        return {"start": start, "end": file.tell(), **kind, **describe_matrices(matrices)}

    def _keeps_stored_form(self, parameter: Parameter) -> bool:
        """Weights are requantized only if --quantization asks for fewer bits than they have."""
        codes = {run.format.codes for run in parameter.weight.packed or ()}
        if self._config.quantization == "int4" and parameter.role is not Role.SENSITIVE_MATRIX:
            return bool(codes) and codes <= {"uint4", "e2m1"}
        return bool(codes)

    def _write_floats(self, parameter: Parameter, file: IO[bytes]) -> list[list[Layout]]:
        values = parameter.weight.read()
        if values.dtype not in _FLOAT_TYPES:
            values = values.float()
        layout = self._layout(parameter, _FLOAT_TYPES[values.dtype])
        narrows = layout.get("type") == "float16" and values.dtype != torch.float16
        matrices = values.reshape(-1, *values.shape[-2:])
        for matrix in matrices:
            for rows in matrix.split(_SLICE_ROWS):
                if narrows and rows.half().isinf().any():
                    raise EngineError(
                        f"{parameter.weight.name} overflows float16. Use --dtype float32."
                    )
                self._write_rows(rows.contiguous(), layout, file)
        return [[layout]] * len(matrices)

    def _write_rows(self, rows: torch.Tensor, whole: Layout, file: IO[bytes]) -> None:
        layout = kernel_layout({**whole, "rows": len(rows)})
        packed = np.zeros(layout.bytes, np.uint8)
        source_type = _kernels.FloatType[_FLOAT_TYPES[rows.dtype]]
        # As bytes, since numpy has no bfloat16.
        self._backend.pack(rows.view(torch.uint8).numpy(), source_type, layout, packed)
        file.write(packed.data)

    def _layout(self, parameter: Parameter, stored: str) -> Layout:
        rows, columns = parameter.weight.shape[-2:]
        shape = {"rows": rows, "columns": columns, "panel_rows": self._backend.panel_rows}
        quantization = self._config.quantization
        if quantization is None:
            # 16-bit weights stay as they are at any dtype: the kernels widen them without loss.
            return {**shape, "type": self._config.dtype if stored == "float32" else stored}
        if quantization == "int8" or parameter.role is Role.SENSITIVE_MATRIX:
            whole_row = columns + -columns % _INT8_PADDING
            return {**shape, "codes": "uint8", "group": whole_row, "scale_type": "float32"}
        return {**shape, "codes": "uint4", "group": INT4_GROUP, "scale_type": "float16"}
