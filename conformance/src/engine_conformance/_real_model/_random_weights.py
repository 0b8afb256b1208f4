"""Random weights that keep activations near 1 at any width, so that no layer's fault is hidden.

Core's own, for benchmarks, are so small that attention hardly depends on the scores.
"""

import math
import zlib
from functools import cache

import torch

from engine.contract import Weight
from engine_conformance._core_models import DummyCheckpoint

# Weights repeat after so many values, since copying is far faster than drawing. It is a prime, so
# no two rows of a real matrix are equal.
_PERIOD = 2_097_143


class RandomCheckpoint(DummyCheckpoint):
    def __init__(self, stored_dtype: str) -> None:
        known = stored_dtype in ("float32", "float16", "bfloat16")
        self._dtype = getattr(torch, stored_dtype if known else "bfloat16")
        self.fingerprint = "random"

    def take(self, name: str, *shape: int) -> Weight:
        def read() -> torch.Tensor:
            mean, deviation = _distribution(name, shape)
            size, start = math.prod(shape), zlib.crc32(name.encode()) % _PERIOD
            period = (mean + deviation * _normal()[start : start + min(size, _PERIOD)]).to(
                self._dtype
            )
            return period.repeat(-(-size // _PERIOD))[:size].view(shape)

        return Weight(name=name, shape=shape, read=read)


def _distribution(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    if len(shape) > 1:
        return 0, shape[-1] ** -0.5
    if name.endswith("dt_bias"):
        return -3, 1  # Small time steps make a recurrent state last.
    return (1 if name.endswith((".weight", "scale", "scalar")) else 0), 0.15


@cache
def _normal() -> torch.Tensor:
    return torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0)).repeat(2)
