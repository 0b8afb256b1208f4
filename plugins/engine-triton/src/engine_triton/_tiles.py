"""Tile sizes of the attention kernel, for each family of GPUs.

They fit each family's registers and shared memory, as the compile tests show. Only Hopper's for
heads up to 256 have been timed, on an H100.
"""

import re
from typing import NamedTuple

from engine.contract import LayerSpec

MAX_HEAD_SIZE = 512
MAX_GQA_GROUP = 64
MAX_ROPE_CHANNELS = 64
"""The channels of a latent layer's keys beyond its values."""


class Tile(NamedTuple):
    rows: int
    """Pairs of a token and a query head. Fewer than 16 would use no matrix instructions."""
    keys: int
    warps: int
    stages: int
    """Reading the block table takes stages too: on NVIDIA, two tiles in flight need 5.
    With fewer, a program waits for each tile, and only other programs compute meanwhile."""


class Tiles(NamedTuple):
    prefill: Tile
    decode: Tile


# Keyed by the largest head size that the tiles take.
_CDNA = {
    64: Tiles(Tile(128, 64, 4, 1), Tile(16, 64, 4, 2)),
    128: Tiles(Tile(128, 64, 4, 1), Tile(16, 64, 4, 1)),
    256: Tiles(Tile(64, 32, 4, 1), Tile(16, 32, 4, 1)),
    512: Tiles(Tile(32, 32, 4, 1), Tile(16, 32, 4, 1)),
}
_RDNA = {
    64: Tiles(Tile(64, 32, 4, 1), Tile(16, 32, 2, 1)),
    128: Tiles(Tile(64, 16, 4, 1), Tile(16, 32, 4, 1)),
    256: Tiles(Tile(32, 16, 8, 1), Tile(16, 16, 8, 1)),
    512: Tiles(Tile(16, 16, 8, 1), Tile(16, 16, 8, 1)),
}
_HOPPER = {
    64: Tiles(Tile(128, 64, 8, 3), Tile(16, 64, 4, 3)),
    128: Tiles(Tile(128, 32, 8, 5), Tile(16, 64, 4, 3)),
    256: Tiles(Tile(128, 64, 8, 3), Tile(16, 64, 8, 3)),
    512: Tiles(Tile(32, 32, 8, 2), Tile(16, 32, 8, 2)),
}
# Sized for the 99 KiB of shared memory that the smaller cards have.
_AMPERE = {
    64: Tiles(Tile(128, 64, 8, 3), Tile(16, 64, 4, 3)),
    128: Tiles(Tile(64, 32, 4, 3), Tile(16, 64, 4, 3)),
    256: Tiles(Tile(32, 32, 8, 2), Tile(16, 32, 4, 3)),
    512: Tiles(Tile(32, 16, 8, 2), Tile(16, 16, 8, 2)),
}
_FAMILIES = {
    r"gfx9(08|0a|4.|5.)": _CDNA,
    r"gfx1[12]..": _RDNA,
    r"sm_90": _HOPPER,
    r"sm_(8\d|1\d\d)": _AMPERE,
}
# For IEEE float32, and for GPUs that Triton has no matrix instructions for.
_FALLBACK = Tiles(Tile(16, 16, 4, 1), Tile(16, 16, 4, 1))


def next_power_of_2(size: int) -> int:
    """As `triton.next_power_of_2`, for code that must not import Triton."""
    return 1 << (size - 1).bit_length()


def value_size(layer: LayerSpec) -> int:
    return layer.latent_size or layer.head_size


def heads_per_program(layer: LayerSpec) -> int:
    """The GQA group, or its largest divisor that a program has registers for."""
    group = layer.heads // layer.kv_heads
    limit = 16 if layer.latent_size or layer.head_size > 256 else MAX_GQA_GROUP
    return max(size for size in range(1, limit + 1) if group % size == 0)


def query_block_size(layer: LayerSpec, tile: Tile) -> int:
    return tile.rows // heads_per_program(layer)


def tiles_for(architecture: str, layer: LayerSpec, dtype: str, fp8: bool) -> Tiles:
    family = next((f for name, f in _FAMILIES.items() if re.fullmatch(name, architecture)), None)
    tiles = _FALLBACK
    if family and dtype != "float32":
        tiles = family[min(size for size in family if size >= value_size(layer))]
    if fp8 and value_size(layer) > 128:
        # These fill the registers, and converting keys and values takes more.
        tile = tiles.prefill
        smaller = tile._replace(keys=16) if tile.keys > 16 else tile._replace(rows=16)
        tiles = tiles._replace(prefill=smaller)
    group = next_power_of_2(heads_per_program(layer))
    return Tiles(*(tile._replace(rows=max(tile.rows, group)) for tile in tiles))
