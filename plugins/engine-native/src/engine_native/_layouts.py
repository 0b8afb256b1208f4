"""A matrix's layout as JSON for the plan, and the kernels' matrices that are built from that."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine_native import _kernels

Layout = dict[str, Any]
"""The arguments of `_kernels.Layout`, with each enum's value by its name."""

_ENUMS: dict[str, Any] = {
    "type": _kernels.FloatType,
    "codes": _kernels.Codes,
    "scale_type": _kernels.ScaleType,
    "shift": _kernels.Shift,
}


def kernel_layout(layout: Layout) -> _kernels.Layout:
    enums = {name: enum[layout[name]] for name, enum in _ENUMS.items() if name in layout}
    return _kernels.Layout(**(layout | enums))


def describe_matrices(matrices: list[list[Layout]]) -> dict[str, Any]:
    """Lists each distinct layout once, since hundreds of experts share one or two."""
    layouts: list[Layout] = []
    for parts in matrices:
        for layout in parts:
            if layout not in layouts:
                layouts.append(layout)
    return {"layouts": layouts, "matrices": [[*map(layouts.index, parts)] for parts in matrices]}


def kernel_matrices(
    description: Mapping[str, Any], data: NDArray[np.uint8]
) -> list[_kernels.FusedMatrix]:
    layouts = [kernel_layout(layout) for layout in description["layouts"]]
    matrices, start = [], 0
    for indices in description["matrices"]:
        parts = []
        for layout in (layouts[index] for index in indices):
            parts.append(_kernels.Matrix(layout, data[start : start + layout.bytes]))
            start += layout.bytes
        matrices.append(_kernels.FusedMatrix(parts))
    return matrices
