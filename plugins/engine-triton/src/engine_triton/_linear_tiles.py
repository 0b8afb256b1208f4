"""Tile sizes of the matmul kernel for quantized weights and experts, for each family of GPUs.

They fit each family's registers and shared memory, as the compile tests show. None has been timed.
"""

import re
from typing import NamedTuple

from engine_triton._formats import BLOCK_INPUTS


class Tile(NamedTuple):
    rows: int
    """Tokens, or pairs of a token and an expert."""
    columns: int
    warps: int
    depth: int = BLOCK_INPUTS
    """Inputs in each step of the loop: BLOCK_K."""


class _Family(NamedTuple):
    """Small, medium and large tiles, by the rows for each matrix. The small is memory-bound."""

    unquantized: tuple[Tile, Tile, Tile]
    packed: tuple[Tile, Tile, Tile]


_SMALL = Tile(16, 64, 4)
_UNQUANTIZED = _SMALL, Tile(64, 128, 8, depth=64), Tile(128, 128, 8, depth=64)
_FAMILIES = {
    r"sm_90|gfx9(08|0a|4.|5.)": _Family(
        _UNQUANTIZED, (_SMALL, Tile(64, 128, 8), Tile(128, 128, 8))
    ),
    # With more rows, warps would share columns, and each dequantize them.
    r"sm_(8\d|1\d\d)": _Family(_UNQUANTIZED, (_SMALL, Tile(32, 128, 4), Tile(32, 128, 4))),
    r"gfx1[12]..": _Family(
        (_SMALL, Tile(64, 128, 8, depth=64), Tile(128, 128, 8, depth=32)),
        (_SMALL, Tile(64, 64, 8), Tile(64, 64, 8)),
    ),
}
# For IEEE float32, and for GPUs that Triton has no matrix instructions for.
_FALLBACK_UNQUANTIZED, _FALLBACK_PACKED = Tile(16, 64, 4, depth=32), Tile(16, 64, 8)


def tile_for(architecture: str, is_float32: bool, packed: bool, rows: int, experts: int) -> Tile:
    """Each tile covers at least a factor of two in `rows`, so the warm-up compiles them all."""
    family = next((f for name, f in _FAMILIES.items() if re.fullmatch(name, architecture)), None)
    if family is None or is_float32:
        return _FALLBACK_PACKED if packed else _FALLBACK_UNQUANTIZED
    small, medium, large = family.packed if packed else family.unquantized
    # Experts get unequal numbers of rows, and one that overflows its tile is read twice.
    if rows <= (small.rows if experts == 1 else small.rows // 2 * experts):
        return small
    return medium if rows <= medium.rows * experts else large
