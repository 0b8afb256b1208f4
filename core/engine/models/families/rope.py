"""Rotary position embeddings: their settings, and the tables made from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from engine._errors import ModelError
from engine.contract import Weight

if TYPE_CHECKING:
    import torch

Scaled = tuple["torch.Tensor", float]
"""Frequencies, and the amplitude of their waves."""


@dataclass(frozen=True)
class Rope:
    width: int
    """The channels of a head that are rotated."""
    parameters: Mapping[str, Any]
    """`rope_parameters`, into which transformers gathers the older spellings."""
    stated_positions: int
    """`max_position_embeddings`."""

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

    def tables(self, length: int) -> tuple[Weight, Weight]:
        """Cosines and sines for that many positions, each `[length, width]`."""
        import torch

        def table(name: str, wave: Callable[[torch.Tensor], torch.Tensor]) -> Weight:
            def read() -> torch.Tensor:
                frequencies, amplitude = self._scaled(length)
                angles = torch.outer(torch.arange(length).float(), frequencies)
                return (wave(angles) * amplitude).repeat(1, 2)

            return Weight(name=name, shape=(length, self.width), read=read)

        return table("rope.cos", torch.cos), table("rope.sin", torch.sin)

    def _scaled(self, length: int) -> Scaled:
        import torch

        exponents = torch.arange(0, self.width, 2).float() / self.width
        return _SCALINGS[self.kind](self, 1.0 / self.parameters["rope_theta"] ** exponents, length)


def _llama3(rope: Rope, frequencies: torch.Tensor, length: int) -> Scaled:
    """Slow waves are stretched by the factor, fast ones kept, and those between blended."""
    turns = rope.original_positions * frequencies / (2 * math.pi)
    low, high = rope.parameters["low_freq_factor"], rope.parameters["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (frequencies / rope.factor).lerp(frequencies, kept), 1.0


def _yarn(rope: Rope, frequencies: torch.Tensor, length: int) -> Scaled:
    """As `_llama3`, but blended by the index of a wave, and with sharper attention."""
    import torch

    given = rope.parameters.get

    def wave_with(turns: float) -> float:
        period = rope.original_positions / (2 * math.pi * turns)
        return rope.width / 2 * math.log(period, rope.parameters["rope_theta"])

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope.factor, 1))

    first, last = wave_with(given("beta_fast") or 32), wave_with(given("beta_slow") or 1)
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
    """One set of factors serves every request: cached keys could not follow a change."""
    short, long = (
        frequencies / frequencies.new_tensor(rope.parameters[name])
        for name in ("short_factor", "long_factor")
    )
    amplitude = math.sqrt(1 + math.log(max(rope.factor, 1), rope.original_positions))
    chosen = long if length > rope.original_positions else short
    return chosen, rope.parameters.get("attention_factor") or amplitude


_SCALINGS: dict[str, Callable[[Rope, torch.Tensor, int], Scaled]] = {
    "default": lambda rope, frequencies, length: (frequencies, 1.0),
    # It departs from the default only past the stated length, where no request may go.
    "dynamic": lambda rope, frequencies, length: (frequencies, 1.0),
    "linear": lambda rope, frequencies, length: (frequencies / rope.parameters["factor"], 1.0),
    "llama3": _llama3,
    "longrope": _longrope,
    "yarn": _yarn,
}
