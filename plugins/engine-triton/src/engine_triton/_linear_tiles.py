"""The shapes of the tiles of products with quantized weights or experts, for each family of GPUs.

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


class _Family(NamedTuple):
    """For few, some and many rows to a matrix. With few, the time goes to reading the matrix."""

    plain: tuple[Tile, Tile, Tile]
    packed: tuple[Tile, Tile, Tile]


_FEW = Tile(16, 64, 4)
_PLAIN = _FEW, Tile(64, 128, 8, depth=64), Tile(128, 128, 8, depth=64)
_FAMILIES = {
    r"sm_90|gfx9(08|0a|4.|5.)": _Family(_PLAIN, (_FEW, Tile(64, 128, 8), Tile(128, 128, 8))),
    # With more rows, warps would share columns, and each dequantize them.
    r"sm_(8\d|1\d\d)": _Family(_PLAIN, (_FEW, Tile(32, 128, 4), Tile(32, 128, 4))),
    r"gfx1[12]..": _Family(
        (_FEW, Tile(64, 128, 8, depth=64), Tile(128, 128, 8, depth=32)),
        (_FEW, Tile(64, 64, 8), Tile(64, 64, 8)),
    ),
}
# For IEEE float32, and for GPUs that Triton has no matrix instructions for.
_SMALL_PLAIN, _SMALL_PACKED = Tile(16, 64, 4, depth=32), Tile(16, 64, 8)


def tile_for(architecture: str, is_float32: bool, packed: bool, rows: int, experts: int) -> Tile:
    """Each serves at least a factor of two in `rows`, so the warm-up's steps meet them all."""
    family = next((f for name, f in _FAMILIES.items() if re.fullmatch(name, architecture)), None)
    if family is None or is_float32:
        return _SMALL_PACKED if packed else _SMALL_PLAIN
    few, some, many = family.packed if packed else family.plain
    # Experts get unequal numbers of rows, and one that overflows its tile is read twice.
    if rows <= (few.rows if experts == 1 else few.rows // 2 * experts):
        return few
    return some if rows <= some.rows * experts else many
