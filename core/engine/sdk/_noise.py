"""The randomness of a draw, which both samplers share so that a seed draws the same token.

A draw is `argmax(probs / exponential noise)`, the Gumbel-max trick or "exponential race": first
among groups of tokens, and then within the winning group. Unlike a search of the cumulative sum, it
seldom changes with the rounding that comes with other batch sizes. The two stages need only
`2 * sqrt(vocab_size)` noise values.

The noise is a tabulation hash: the seed picks four windows of a fixed table of random integers,
whose sum is uniform modulo 2**29. So the host makes only four offsets, and a device needs no
64-bit product, shift or overflow, on which devices differ.
"""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

UNIFORM_MASK = 2**29 - 1
# A little under 2**-29, so that rounding to float32 never gives 1.
UNIFORM_SCALE = (1 - 2**-23) / 2**29
# A probability is divided by its noise, and 0 / 0 would win the argmax.
MIN_NOISE = 2**-30


def group_size(vocab_size: int) -> int:
    """The number of tokens in a group, which is also the number of groups."""
    return math.isqrt(vocab_size - 1) + 1


@cache
def noise_table(width: int) -> NDArray[np.int32]:
    """It has a window of that width at each 16-bit offset."""
    bits = _splitmix64(np.zeros(1, np.uint64), np.arange(2**16 + width))
    return (bits & np.uint64(UNIFORM_MASK)).astype(np.int32)


def noise_offsets(seeds: NDArray[np.uint64], attempts: NDArray[np.intp] | int) -> NDArray[np.int32]:
    """`[len(seeds), 4]`. Top-p may draw again, and each attempt has other noise."""
    return _splitmix64(seeds, attempts).astype("<u8").view("<u2").reshape(-1, 4).astype(np.int32)


def exponential_noise(offsets: NDArray[np.int32], width: int) -> NDArray[np.float32]:
    """Positive exponential variates for one draw, on the host."""
    table = noise_table(width)
    a, b, c, d = (table[offset : offset + width] for offset in offsets.tolist())
    uniform = ((a + b + c + d) & UNIFORM_MASK).astype(np.float32)
    noise: NDArray[np.float32] = np.maximum(-np.log1p(uniform * -UNIFORM_SCALE), MIN_NOISE)
    return noise


def _splitmix64(seeds: NDArray[np.uint64], index: NDArray[np.intp] | int) -> NDArray[np.uint64]:
    """Output number `index` of SplitMix64, for each seed."""
    bits: NDArray[np.uint64]
    bits = seeds + np.array(index + 1, np.uint64, ndmin=1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits
