"""The randomness of a draw, which both samplers share so that a seed draws the same token.

A draw is an exponential race, first among groups of tokens and then within the winner. Unlike a
walk along the cumulative sum, a race is not upset by the rounding that comes with other batch
sizes. Two rounds need noise for only twice the root of the vocabulary.
"""

import math

import numpy as np
from numpy.typing import NDArray


def group_size(vocab_size: int) -> int:
    """The number of tokens in a group, which is also the number of groups."""
    return math.isqrt(vocab_size - 1) + 1


def exponential_noise(seeds: NDArray[np.uint64], width: int) -> NDArray[np.float32]:
    """The first outputs of SplitMix64 from each seed, as positive exponential variates."""
    bits = seeds[:, None] + np.arange(1, width + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    uniform = ((bits >> np.uint64(12)) + 0.5) / 2.0**52
    return np.asarray(-np.log(uniform), np.float32)
