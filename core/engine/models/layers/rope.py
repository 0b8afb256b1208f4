"""Rotary position embeddings (RoPE): their scaling types, and their cos/sin tables."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from engine._errors import ModelError
from engine.contract import ModelInputs, Ops, Weight

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

Tensor = TypeVar("Tensor")
ScaledFrequencies = tuple["torch.Tensor", float]
"""`inv_freq`, and the `attention_factor` that multiplies the cosines and sines."""


@dataclass(frozen=True)
class Rope:
    head_size: int
    parameters: Mapping[str, Any]
    """The config's `rope_parameters`, which includes the older `rope_theta` and `rope_scaling`."""
    max_position_embeddings: int
    interleaved: bool = False
    """GPT-J style: adjacent channels form a pair. Otherwise NeoX style, half a head apart."""
    llama_4_scaling_beta: float = 0.0
    """Queries are scaled by `1 + beta * log(1 + position // original_max_positions)`."""
    scales_queries: bool = False
    """These are the queries' own tables, which include that scale."""

    def __post_init__(self) -> None:
        if self.rope_type not in _SCALINGS:
            raise ModelError(
                f"The rope type {self.rope_type!r} is not implemented. "
                f"Use a model with one of: {', '.join(_SCALINGS)}."
            )
        self._scaled(1)  # A parameter that is missing or wrong fails here, before any download.

    @property
    def rope_type(self) -> str:
        return str(self.parameters["rope_type"])

    @property
    def rotary_dim(self) -> int:
        """The number of channels of a head that are rotated."""
        return int(self.head_size * self.parameters.get("partial_rotary_factor", 1)) // 2 * 2

    @property
    def channel_order(self) -> list[int]:
        """The stored channels of a head in the order that `Ops.rope` takes them."""
        pairs, half = self.rotary_dim // 2, self.head_size // 2
        rotated = list(range(self.rotary_dim))
        if self.interleaved:
            rotated = rotated[::2] + rotated[1::2]
        elif self.rope_type == "proportional":
            rotated = [*range(pairs), *range(half, half + pairs)]
        return rotated + sorted(set(range(self.head_size)) - set(rotated))

    @property
    def original_max_positions(self) -> int:
        return int(self.parameters["original_max_position_embeddings"])

    @property
    def factor(self) -> float:
        return (
            self.parameters.get("factor")
            or self.max_position_embeddings / self.original_max_positions
        )

    @property
    def max_positions(self) -> int:
        """Users often add YaRN to a config without raising `max_position_embeddings`."""
        stretched = (
            int(self.original_max_positions * self.factor) if self.rope_type == "yarn" else 0
        )
        return max(self.max_position_embeddings, stretched)

    @property
    def long_factor_after(self) -> int | None:
        return self.original_max_positions if self.rope_type == "longrope" else None

    def for_queries(self, length: int) -> Rope:
        grow = self.llama_4_scaling_beta and length > self.original_max_positions
        return replace(self, scales_queries=True) if grow else self

    def inv_freq(self) -> NDArray[np.float32]:
        """The inverse frequencies for a sequence within the original context length."""
        return self._scaled(1)[0].numpy()

    def tables(self, lengths: Sequence[int]) -> tuple[Weight, Weight]:
        """The cos and sin tables, with one section of rows for each of these sequence lengths."""
        import torch

        def table(name: str, function: Callable[[torch.Tensor], torch.Tensor]) -> Weight:
            def rows(length: int) -> torch.Tensor:
                inv_freq, attention_factor = self._scaled(length)
                positions = torch.arange(length).float()
                values = function(torch.outer(positions, inv_freq)) * attention_factor
                if self.scales_queries:
                    growth = (
                        self.llama_4_scaling_beta
                        * (positions // self.original_max_positions).log1p()
                    )
                    values *= 1 + growth.unsqueeze(1)
                return values

            return Weight(
                name=name,
                shape=(sum(lengths), self.rotary_dim),
                read=lambda: torch.cat([rows(length) for length in lengths]).repeat(1, 2),
            )

        return table("rope.cos", torch.cos), table("rope.sin", torch.sin)

    def _scaled(self, length: int) -> ScaledFrequencies:
        import torch

        # Proportional RoPE keeps the first frequencies of a rope over the whole head.
        dim = self.head_size if self.rope_type == "proportional" else self.rotary_dim
        exponents = torch.arange(0, self.rotary_dim, 2).float() / dim
        return _SCALINGS[self.rope_type](
            self, 1.0 / self.parameters["rope_theta"] ** exponents, length
        )


class RopeTables(Generic[Tensor]):
    """A model's tables on the device. Layers with equal ropes share them."""

    def __init__(self, ops: Ops[Tensor], max_model_len: int, rope_positions: bool) -> None:
        self._ops, self._length, self._rope_positions = ops, max_model_len, rope_positions
        self._ropes: list[Rope] = []
        self._tables: list[list[Tensor]] = []

    def index(self, rope: Rope) -> int:
        """Loads the rope's tables if they are new, and returns their index in `cos_sin`."""
        if rope not in self._ropes:
            # LongRoPE's long table follows the short one. The scheduler offsets the positions.
            short = (
                [rope.long_factor_after] if self._rope_positions and rope.long_factor_after else []
            )
            self._ropes.append(rope)
            self._tables.append(list(map(self._ops.constant, rope.tables([*short, self._length]))))
        return self._ropes.index(rope)

    def cos_sin(self, inputs: ModelInputs[Tensor]) -> list[list[Tensor]]:
        positions = inputs.rope_positions if self._rope_positions else inputs.positions
        assert positions is not None
        return [[self._ops.take_rows(table, positions) for table in pair] for pair in self._tables]


def _llama3(rope: Rope, inv_freq: torch.Tensor, length: int) -> ScaledFrequencies:
    """Low frequencies are divided by the factor, high ones are kept, and the rest interpolated."""
    rotations = rope.original_max_positions * inv_freq / (2 * math.pi)
    low, high = rope.parameters["low_freq_factor"], rope.parameters["high_freq_factor"]
    smooth = ((rotations - low) / (high - low)).clamp(0, 1)
    return (inv_freq / rope.factor).lerp(inv_freq, smooth), 1.0


def _yarn(rope: Rope, inv_freq: torch.Tensor, length: int) -> ScaledFrequencies:
    """NTK-by-parts: a linear ramp over the frequency index, from extrapolation to interpolation."""
    import torch

    given = rope.parameters.get

    def correction_dim(rotations: float) -> float:
        period = rope.original_max_positions / (2 * math.pi * rotations)
        return rope.rotary_dim / 2 * math.log(period, rope.parameters["rope_theta"])

    def mscale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope.factor, 1))

    first, last = correction_dim(given("beta_fast") or 32), correction_dim(given("beta_slow") or 1)
    if given("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.rotary_dim - 1)
    ramp = ((torch.arange(len(inv_freq)) - first) / (last - first or 1e-3)).clamp(0, 1)
    attention_factor = mscale(1)
    if (numerator := given("mscale")) and (denominator := given("mscale_all_dim")):
        attention_factor = mscale(numerator) / mscale(denominator)
    blended = torch.lerp(inv_freq, inv_freq / rope.factor, ramp)
    return blended, given("attention_factor") or attention_factor


def _longrope(rope: Rope, inv_freq: torch.Tensor, length: int) -> ScaledFrequencies:
    """The factors depend on whether the sequence is longer than the original length."""
    short, long = (
        inv_freq / inv_freq.new_tensor(rope.parameters[name])
        for name in ("short_factor", "long_factor")
    )
    attention_factor = math.sqrt(1 + math.log(max(rope.factor, 1), rope.original_max_positions))
    chosen = long if length > rope.original_max_positions else short
    return chosen, rope.parameters.get("attention_factor") or attention_factor


def _proportional(rope: Rope, inv_freq: torch.Tensor, length: int) -> ScaledFrequencies:
    return inv_freq / rope.parameters.get("factor", 1.0), 1.0


_SCALINGS: dict[str, Callable[[Rope, torch.Tensor, int], ScaledFrequencies]] = {
    "default": lambda rope, inv_freq, length: (inv_freq, 1.0),
    # Dynamic NTK differs from the default only past `max_position_embeddings`, which is the limit.
    "dynamic": lambda rope, inv_freq, length: (inv_freq, 1.0),
    "linear": lambda rope, inv_freq, length: (inv_freq / rope.parameters["factor"], 1.0),
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
