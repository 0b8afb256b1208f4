"""Rotary position embeddings: their settings, and the tables made from them."""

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
Scaled = tuple["torch.Tensor", float]
"""Frequencies, and the factor on their cosines and sines."""


@dataclass(frozen=True)
class Rope:
    head_size: int
    parameters: Mapping[str, Any]
    """`rope_parameters`, into which transformers gathers the older spellings."""
    stated_positions: int
    """`max_position_embeddings`."""
    interleaved: bool = False
    """A channel is paired with its neighbour."""
    query_beta: float = 0.0
    """Queries grow by `1 + query_beta * log(1 + position // original_positions)`."""
    scales_queries: bool = False
    """The tables include that factor."""

    def __post_init__(self) -> None:
        if self.kind not in _SCALINGS:
            raise ModelError(
                f"The rope type {self.kind!r} is not implemented. "
                f"Use a model with one of: {', '.join(_SCALINGS)}."
            )
        self._scaled(1)  # A parameter that is missing or wrong fails here, before any download.

    @property
    def kind(self) -> str:
        return str(self.parameters["rope_type"])

    @property
    def width(self) -> int:
        """The channels of a head that are rotated."""
        return int(self.head_size * self.parameters.get("partial_rotary_factor", 1)) // 2 * 2

    @property
    def channel_order(self) -> list[int]:
        """The stored channels of a head in the order that `Ops.rope` takes them."""
        pairs, half = self.width // 2, self.head_size // 2
        rotated = list(range(self.width))
        if self.interleaved:
            rotated = rotated[::2] + rotated[1::2]
        elif self.kind == "proportional":
            rotated = [*range(pairs), *range(half, half + pairs)]
        return rotated + sorted(set(range(self.head_size)) - set(rotated))

    @property
    def original_positions(self) -> int:
        return int(self.parameters["original_max_position_embeddings"])

    @property
    def factor(self) -> float:
        return self.parameters.get("factor") or self.stated_positions / self.original_positions

    @property
    def max_positions(self) -> int:
        """People turn YaRN on by adding it to a config, and leave the stated length as it was."""
        stretched = int(self.original_positions * self.factor) if self.kind == "yarn" else 0
        return max(self.stated_positions, stretched)

    @property
    def long_after(self) -> int | None:
        return self.original_positions if self.kind == "longrope" else None

    def for_queries(self, length: int) -> Rope:
        grow = self.query_beta and length > self.original_positions
        return replace(self, scales_queries=True) if grow else self

    def frequencies(self) -> NDArray[np.float32]:
        """For a sequence within the original length."""
        return self._scaled(1)[0].numpy()

    def tables(self, lengths: Sequence[int]) -> tuple[Weight, Weight]:
        """Cosines and sines, each with a run of rows for the sequences of each of these lengths."""
        import torch

        def table(name: str, wave: Callable[[torch.Tensor], torch.Tensor]) -> Weight:
            def rows(length: int) -> torch.Tensor:
                frequencies, amplitude = self._scaled(length)
                positions = torch.arange(length).float()
                values = wave(torch.outer(positions, frequencies)) * amplitude
                if self.scales_queries:
                    growth = self.query_beta * (positions // self.original_positions).log1p()
                    values *= 1 + growth.unsqueeze(1)
                return values

            return Weight(
                name=name,
                shape=(sum(lengths), self.width),
                read=lambda: torch.cat([rows(length) for length in lengths]).repeat(1, 2),
            )

        return table("rope.cos", torch.cos), table("rope.sin", torch.sin)

    def _scaled(self, length: int) -> Scaled:
        import torch

        # A proportional rope has the first frequencies of one that rotates the whole head.
        spread = self.head_size if self.kind == "proportional" else self.width
        exponents = torch.arange(0, self.width, 2).float() / spread
        return _SCALINGS[self.kind](self, 1.0 / self.parameters["rope_theta"] ** exponents, length)


class RopeTables(Generic[Tensor]):
    """A model's tables on the device. Layers with equal ropes share them."""

    def __init__(self, ops: Ops[Tensor], max_model_len: int, rope_positions: bool) -> None:
        self._ops, self._length, self._rope_positions = ops, max_model_len, rope_positions
        self._ropes: list[Rope] = []
        self._tables: list[list[Tensor]] = []

    def index(self, rope: Rope) -> int:
        """At load: the rope's place in `cos_sin`."""
        if rope not in self._ropes:
            # The scheduler sends a long sequence's positions past the rows for the short ones.
            short = [rope.long_after] if self._rope_positions and rope.long_after else []
            self._ropes.append(rope)
            self._tables.append(list(map(self._ops.constant, rope.tables([*short, self._length]))))
        return self._ropes.index(rope)

    def cos_sin(self, inputs: ModelInputs[Tensor]) -> list[list[Tensor]]:
        positions = inputs.rope_positions if self._rope_positions else inputs.positions
        assert positions is not None
        return [[self._ops.take_rows(table, positions) for table in pair] for pair in self._tables]


def _llama3(rope: Rope, frequencies: torch.Tensor, length: int) -> Scaled:
    """Low frequencies are divided by the factor, high ones kept, and those between blended."""
    turns = rope.original_positions * frequencies / (2 * math.pi)
    low, high = rope.parameters["low_freq_factor"], rope.parameters["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (frequencies / rope.factor).lerp(frequencies, kept), 1.0


def _yarn(rope: Rope, frequencies: torch.Tensor, length: int) -> Scaled:
    """As `_llama3`, but blended by the index of a frequency, and with sharper attention."""
    import torch

    given = rope.parameters.get

    def index_with(turns: float) -> float:
        period = rope.original_positions / (2 * math.pi * turns)
        return rope.width / 2 * math.log(period, rope.parameters["rope_theta"])

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope.factor, 1))

    first, last = index_with(given("beta_fast") or 32), index_with(given("beta_slow") or 1)
    if given("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.width - 1)
    stretched = ((torch.arange(len(frequencies)) - first) / (last - first or 1e-3)).clamp(0, 1)
    amplitude = sharpening(1)
    if (top := given("mscale")) and (bottom := given("mscale_all_dim")):
        amplitude = sharpening(top) / sharpening(bottom)
    blended = torch.lerp(frequencies, frequencies / rope.factor, stretched)
    return blended, given("attention_factor") or amplitude


def _longrope(rope: Rope, frequencies: torch.Tensor, length: int) -> Scaled:
    """The factors depend on whether the sequence is longer than the original length."""
    short, long = (
        frequencies / frequencies.new_tensor(rope.parameters[name])
        for name in ("short_factor", "long_factor")
    )
    amplitude = math.sqrt(1 + math.log(max(rope.factor, 1), rope.original_positions))
    chosen = long if length > rope.original_positions else short
    return chosen, rope.parameters.get("attention_factor") or amplitude


def _proportional(rope: Rope, frequencies: torch.Tensor, length: int) -> Scaled:
    return frequencies / rope.parameters.get("factor", 1.0), 1.0


_SCALINGS: dict[str, Callable[[Rope, torch.Tensor, int], Scaled]] = {
    "default": lambda rope, frequencies, length: (frequencies, 1.0),
    # It departs from the default only past the stated length, where no request may go.
    "dynamic": lambda rope, frequencies, length: (frequencies, 1.0),
    "linear": lambda rope, frequencies, length: (frequencies / rope.parameters["factor"], 1.0),
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
