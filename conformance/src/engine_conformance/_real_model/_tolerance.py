"""How far a plugin may be from the float32 reference.

No fixed figure fits both 2 random layers and 80 trained ones. So the reference also runs in
bfloat16, and its own error there, the noise, sets the limit for this model and these tokens.
"""

from typing import NamedTuple

import numpy as np

from engine.contract import DType

_MARGIN = 3
_BITS: dict[DType, int] = {"bfloat16": 8, "float16": 11, "float32": 24}


class Measure(NamedTuple):
    name: str
    error: float
    limit: float

    @property
    def holds(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        if not np.isfinite(self.error):
            return "NaN or infinity"
        return f"{self.error:.2g} {self.name} (limit {self.limit:.2g})"


def limit(noise: float, dtype: DType) -> float:
    """A finer dtype is credited with half of its extra bits.

    The other half is for what rounding an op's result does not cover, such as long sums.
    """
    return float(_MARGIN * noise * 2 ** ((_BITS["bfloat16"] - _BITS[dtype]) / 2))
