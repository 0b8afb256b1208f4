"""Rotary position embeddings: their settings, and the tables made from them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from engine._errors import ModelError
from engine.contract import Weight

Parameters = Mapping[str, Any]


@dataclass(frozen=True)
class Rope:
    width: int
    """The channels of a head that are rotated."""
    parameters: Parameters
    """`rope_parameters`, into which transformers gathers the older spellings."""

    def __post_init__(self) -> None:
        if (kind := self.parameters["rope_type"]) not in _SCALINGS:
            raise ModelError(
                f"The rope type {kind!r} is not implemented. "
                f"Use a model with one of: {', '.join(_SCALINGS)}."
            )

    def tables(self, length: int) -> tuple[Weight, Weight]:
        """Cosines and sines for that many positions, each `[length, width]`."""

        def angles() -> torch.Tensor:
            exponents = torch.arange(0, self.width, 2).float() / self.width
            frequencies = 1.0 / self.parameters["rope_theta"] ** exponents
            frequencies = _SCALINGS[self.parameters["rope_type"]](frequencies, self.parameters)
            return torch.outer(torch.arange(length).float(), frequencies).repeat(1, 2)

        shape = (length, self.width)
        return (
            Weight(name="rope.cos", shape=shape, read=lambda: angles().cos()),
            Weight(name="rope.sin", shape=shape, read=lambda: angles().sin()),
        )


def _llama3(frequencies: torch.Tensor, parameters: Parameters) -> torch.Tensor:
    """Slow waves are stretched by the factor, fast ones kept, and those between blended."""
    turns = parameters["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / parameters["factor"], frequencies, kept)


_SCALINGS: dict[str, Callable[[torch.Tensor, Parameters], torch.Tensor]] = {
    "default": lambda frequencies, _: frequencies,
    "linear": lambda frequencies, parameters: frequencies / parameters["factor"],
    "llama3": _llama3,
}
