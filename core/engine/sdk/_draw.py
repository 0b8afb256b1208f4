"""Random draws on a torch device, with no wait for it and no sort of the vocabulary.

Top-p without top-k is rejection sampling. A drawn token is in the nucleus if the likelier ones hold
less than `top_p`. If it is not, the next attempt draws among those likelier ones alone.

The host cannot see when a row is done, so it enqueues enough attempts. Each rejection cuts the
remaining probability by a uniform factor or more, so their count is at most Poisson with the mean
`-log(top_p)`. A row that none of them settles takes its likeliest token.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.contract import Sampling
from engine.sdk._device import TorchDevice
from engine.sdk._noise import (
    LEAST_NOISE,
    UNIFORM_MASK,
    UNIFORM_SCALE,
    group_size,
    noise_offsets,
    noise_table,
)

# The chance that a row is left unsettled: no more than float32's rounding of its probabilities.
_UNSETTLED = 2**-24
# For 1, 2, ... attempts, the largest mean that they cover, by the bound mean**n / n! on the tail.
_COVERED_MEANS = np.array([(math.factorial(n) * _UNSETTLED) ** (1 / n) for n in range(1, 64)])
# A GPU's sort takes about ten times the memory of what it sorts.
_MOST_SORTED_AT_ONCE = 1 << 20


def top_p_attempts(top_p: NDArray[np.float32], vocab_size: int) -> NDArray[np.intp]:
    """5 for 0.95, 6 for 0.9 and 10 for 0.5."""
    # Below 1 / vocab_size, the nucleus is the likeliest token.
    return _COVERED_MEANS.searchsorted(-np.log(np.maximum(top_p, 1 / vocab_size))) + 1


class Drawer:
    def __init__(self, device: TorchDevice) -> None:
        self._upload = device.upload
        self._tables: dict[int, tuple[Tensor, Tensor]] = {}

    def draw(self, logits: Tensor, likeliest: Tensor, sampling: Sampling) -> Tensor:
        """`likeliest`, with a draw in its place in each row that has a temperature."""
        count, vocab_size = logits.shape
        rejects = (sampling.top_p < 1) & (sampling.top_k == 0)
        attempts = np.where(rejects, top_p_attempts(sampling.top_p, vocab_size), 0)
        # Most attempts first and then largest top-k, so that each part of the work is a slice.
        rows = np.lexsort((-sampling.top_k, -attempts))
        rows = rows[sampling.temperature[rows] != 0]
        if np.array_equal(rows, np.arange(count)):
            return self._draw_rows(logits, likeliest, sampling, rows, attempts)
        at = self._upload(rows)
        logits, own = logits.index_select(0, at), likeliest.index_select(0, at)
        return likeliest.index_copy(
            0, at, self._draw_rows(logits, own, sampling, rows, attempts[rows])
        )

    def _draw_rows(
        self,
        logits: Tensor,
        likeliest: Tensor,
        sampling: Sampling,
        rows: NDArray[np.intp],
        attempts: NDArray[np.intp],
    ) -> Tensor:
        count, vocab_size = logits.shape
        side = group_size(vocab_size)
        # Probabilities, scaled so that the likeliest token has 1, and padded to a square.
        weights = logits.new_empty(count, side * side)
        weights[:, vocab_size:] = -math.inf
        torch.sub(logits, logits.gather(1, likeliest[:, None]), out=weights[:, :vocab_size])
        weights.div_(self._upload(sampling.temperature[rows, None])).exp_()
        if (min_p := sampling.min_p[rows, None]).any():
            weights.masked_fill_(weights < self._upload(min_p), 0)
        top_k, top_p = sampling.top_k[rows], sampling.top_p[rows]
        start = rejecting = int(np.count_nonzero(attempts))
        end = rejecting + int(np.count_nonzero(top_k))
        while start < end:
            part = slice(start, min(end, start + max(1, _MOST_SORTED_AT_ONCE // int(top_k[start]))))
            self._top_k(weights[part], top_k[part, None], top_p[part, None])
            start = part.stop

        groups = weights.view(count, side, side)
        sums = groups.sum(-1)
        sizes = [count, *(int(np.count_nonzero(attempts > n)) for n in range(1, attempts[0]))]
        noise = self._noise(sampling.seeds[rows], sizes, 2 * side)
        tokens, drawn = _race(groups, sums, noise[0])
        if rejecting:
            wanted = sums[:rejecting].sum(-1) * self._upload(top_p[:rejecting])
            first = tokens[:rejecting], drawn[:rejecting]
            tokens[:rejecting] = _first_in_nucleus(
                groups[:rejecting], wanted, first, noise[1:], likeliest[:rejecting]
            )
        # With NaN among the weights the padding may win, and the next step may be fed the token.
        return tokens.clamp_(max=vocab_size - 1)

    def _top_k(self, weights: Tensor, top_k: NDArray[np.int32], top_p: NDArray[np.float32]) -> None:
        """Zero what top-k drops, and then what top-p drops of the rest."""
        largest = _largest(weights, int(top_k.max()))
        last_kept = self._upload(top_k.astype(np.int64) - 1)
        if (top_p < 1).any():
            total = largest.cumsum(-1)
            # Twice the total stands for "off": in floats the sum is complete before its last term.
            share = self._upload(np.where(top_p < 1, top_p, np.float32(2)))
            short = total < total.gather(1, last_kept) * share
            last_kept = torch.minimum(last_kept, short.sum(-1, keepdim=True))
        weights.masked_fill_(weights < largest.gather(1, last_kept), 0)

    def _noise(self, seeds: NDArray[np.uint64], sizes: list[int], width: int) -> list[Tensor]:
        """For each attempt, `exponential_noise` for so many of the first seeds."""
        if width not in self._tables:
            columns = np.arange(width, dtype=np.int32)
            self._tables[width] = self._upload(noise_table(width)), self._upload(columns)
        table, window = self._tables[width]
        keys = np.concatenate([seeds[:size] for size in sizes])
        offsets = noise_offsets(keys, np.repeat(np.arange(len(sizes)), sizes))
        places = self._upload(offsets[:, :, None]) + window
        terms = table.index_select(0, places.view(-1)).view(places.shape)
        uniform = terms.sum(1, dtype=torch.int32).bitwise_and_(UNIFORM_MASK).float()
        noise = uniform.mul_(-UNIFORM_SCALE).log1p_().neg_().clamp_(min=LEAST_NOISE)
        return list(torch.split(noise, sizes))


def _race(groups: Tensor, sums: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens that win the race that `_noise.py` describes, and their weights `[R, 1]`."""
    count, side = sums.shape
    group = (sums / noise[:, :side]).argmax(-1)
    members = groups.gather(1, group.view(count, 1, 1).expand(count, 1, side)).squeeze(1)
    member = (members / noise[:, side:]).argmax(-1)
    return member.add(group, alpha=side), members.gather(1, member[:, None])


def _first_in_nucleus(
    groups: Tensor,
    wanted: Tensor,
    first: tuple[Tensor, Tensor],
    later_noise: list[Tensor],
    likeliest: Tensor,
) -> Tensor:
    """`first` is the first attempt's race. Each later one is for as many rows as it has noise."""
    chosen, (tokens, drawn) = likeliest.clone(), first
    for noise in [*later_noise, None]:
        count = len(tokens)
        groups[:count].masked_fill_(groups[:count] <= drawn[:, :, None], 0)
        sums = groups[:count].sum(-1)
        accepted = sums.sum(-1) < wanted[:count]
        chosen[:count] = torch.where(accepted, tokens, chosen[:count])
        wanted[:count].masked_fill_(accepted, 0)  # No later attempt is below this.
        if noise is None or (wanted.is_cpu and not wanted.any()):  # On a CPU, looking is free.
            break
        tokens, drawn = _race(groups[: len(noise)], sums[: len(noise)], noise)
    return chosen


def _largest(weights: Tensor, count: int) -> Tensor:
    if weights.is_cpu:  # numpy's are vectorised, and some ten times as fast as torch's.
        top = np.partition(weights.numpy(), -count)[:, -count:]
        return torch.from_numpy(np.sort(top)[:, ::-1].copy())
    return weights.topk(count).values
