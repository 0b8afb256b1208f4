"""Random sampling on a torch device, with no host sync and no sort of the vocabulary.

Top-p without top-k is rejection sampling. A drawn token is in the nucleus if the likelier ones hold
less than `top_p`. If it is not, the next attempt draws among those likelier ones alone.

The host cannot see when a row is done, so it enqueues enough attempts. Each rejection cuts the
remaining probability by a uniform factor or more, so their count is at most Poisson with the mean
`-log(top_p)`. A row whose attempts are all rejected takes its likeliest token.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.contract import Sampling
from engine.sdk._device import TorchDevice
from engine.sdk._noise import (
    MIN_NOISE,
    UNIFORM_MASK,
    UNIFORM_SCALE,
    group_size,
    noise_offsets,
    noise_table,
)

# That all of a row's attempts are rejected. It is no more than float32's rounding error.
_FAILURE_PROBABILITY = 2**-24
# For 1, 2, ... attempts, the largest mean that they cover, by the bound mean**n / n! on the tail.
_COVERED_MEANS = np.array(
    [(math.factorial(n) * _FAILURE_PROBABILITY) ** (1 / n) for n in range(1, 64)]
)
# A GPU's sort takes about ten times the memory of what it sorts.
_MAX_SORTED_AT_ONCE = 1 << 20


def top_p_attempts(top_p: NDArray[np.float32], vocab_size: int) -> NDArray[np.intp]:
    """5 for 0.95, 6 for 0.9 and 10 for 0.5."""
    # Below 1 / vocab_size, the nucleus is the likeliest token.
    return _COVERED_MEANS.searchsorted(-np.log(np.maximum(top_p, 1 / vocab_size))) + 1


class RandomSampler:
    def __init__(self, device: TorchDevice) -> None:
        self._upload = device.upload
        self._tables: dict[int, tuple[Tensor, Tensor]] = {}

    def draw(self, logits: Tensor, greedy: Tensor, sampling: Sampling) -> Tensor:
        """A token for each row: a random one, or that of `greedy` where the temperature is 0."""
        count, vocab_size = logits.shape
        rejects = (sampling.top_p < 1) & (sampling.top_k == 0)
        attempts = np.where(rejects, top_p_attempts(sampling.top_p, vocab_size), 0)
        # Most attempts first and then largest top-k, so that each part of the work is a slice.
        rows = np.lexsort((-sampling.top_k, -attempts))
        rows = rows[sampling.temperature[rows] != 0]
        if np.array_equal(rows, np.arange(count)):
            return self._draw_rows(logits, greedy, sampling, rows, attempts)
        indices = self._upload(rows)
        logits, row_greedy = logits.index_select(0, indices), greedy.index_select(0, indices)
        return greedy.index_copy(
            0, indices, self._draw_rows(logits, row_greedy, sampling, rows, attempts[rows])
        )

    def _draw_rows(
        self,
        logits: Tensor,
        greedy: Tensor,
        sampling: Sampling,
        rows: NDArray[np.intp],
        attempts: NDArray[np.intp],
    ) -> Tensor:
        count, vocab_size = logits.shape
        group_len = group_size(vocab_size)
        # Probabilities, scaled so that the likeliest token has 1, and padded to a square.
        probs = logits.new_empty(count, group_len * group_len)
        probs[:, vocab_size:] = -math.inf
        torch.sub(logits, logits.gather(1, greedy[:, None]), out=probs[:, :vocab_size])
        probs.div_(self._upload(sampling.temperature[rows, None])).exp_()
        if (min_p := sampling.min_p[rows, None]).any():
            probs.masked_fill_(probs < self._upload(min_p), 0)
        top_k, top_p = sampling.top_k[rows], sampling.top_p[rows]
        start = rejecting = int(np.count_nonzero(attempts))
        end = rejecting + int(np.count_nonzero(top_k))
        while start < end:
            part = slice(start, min(end, start + max(1, _MAX_SORTED_AT_ONCE // int(top_k[start]))))
            self._top_k(probs[part], top_k[part, None], top_p[part, None])
            start = part.stop

        groups = probs.view(count, group_len, group_len)
        sums = groups.sum(-1)
        sizes = [count, *(int(np.count_nonzero(attempts > n)) for n in range(1, attempts[0]))]
        noise = self._noise(sampling.seeds[rows], sizes, 2 * group_len)
        tokens, drawn = _exponential_race(groups, sums, noise[0])
        if rejecting:
            top_p_mass = sums[:rejecting].sum(-1) * self._upload(top_p[:rejecting])
            first = tokens[:rejecting], drawn[:rejecting]
            tokens[:rejecting] = _first_in_nucleus(
                groups[:rejecting], top_p_mass, first, noise[1:], greedy[:rejecting]
            )
        # In a row with NaN the padding may win, and the next step may be fed that token.
        return tokens.clamp_(max=vocab_size - 1)

    def _top_k(self, probs: Tensor, top_k: NDArray[np.int32], top_p: NDArray[np.float32]) -> None:
        """Zero what top-k drops, and then what top-p drops of the rest."""
        largest = _largest(probs, int(top_k.max()))
        last_kept = self._upload(top_k.astype(np.int64) - 1)
        if (top_p < 1).any():
            total = largest.cumsum(-1)
            # 2 turns top-p off. 1 would not: a float sum reaches its total before the last term.
            limit = self._upload(np.where(top_p < 1, top_p, np.float32(2)))
            below_top_p = total < total.gather(1, last_kept) * limit
            last_kept = torch.minimum(last_kept, below_top_p.sum(-1, keepdim=True))
        probs.masked_fill_(probs < largest.gather(1, last_kept), 0)

    def _noise(self, seeds: NDArray[np.uint64], sizes: list[int], width: int) -> list[Tensor]:
        """For each attempt, `exponential_noise` for the first `sizes[attempt]` seeds."""
        if width not in self._tables:
            columns = np.arange(width, dtype=np.int32)
            self._tables[width] = self._upload(noise_table(width)), self._upload(columns)
        table, window = self._tables[width]
        keys = np.concatenate([seeds[:size] for size in sizes])
        offsets = noise_offsets(keys, np.repeat(np.arange(len(sizes)), sizes))
        indices = self._upload(offsets[:, :, None]) + window
        terms = table.index_select(0, indices.view(-1)).view(indices.shape)
        uniform = terms.sum(1, dtype=torch.int32).bitwise_and_(UNIFORM_MASK).float()
        noise = uniform.mul_(-UNIFORM_SCALE).log1p_().neg_().clamp_(min=MIN_NOISE)
        return list(torch.split(noise, sizes))


def _exponential_race(groups: Tensor, sums: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens drawn as `_noise.py` describes, and their unnormalized probabilities `[R, 1]`."""
    count, group_len = sums.shape
    group = (sums / noise[:, :group_len]).argmax(-1)
    members = groups.gather(1, group.view(count, 1, 1).expand(count, 1, group_len)).squeeze(1)
    member = (members / noise[:, group_len:]).argmax(-1)
    return member.add(group, alpha=group_len), members.gather(1, member[:, None])


def _first_in_nucleus(
    groups: Tensor,
    top_p_mass: Tensor,
    first: tuple[Tensor, Tensor],
    later_noise: list[Tensor],
    greedy: Tensor,
) -> Tensor:
    """`first` is the first attempt's draw. A later attempt covers as many rows as its noise has."""
    chosen, (tokens, drawn) = greedy.clone(), first
    for noise in [*later_noise, None]:
        count = len(tokens)
        groups[:count].masked_fill_(groups[:count] <= drawn[:, :, None], 0)
        sums = groups[:count].sum(-1)
        accepted = sums.sum(-1) < top_p_mass[:count]
        chosen[:count] = torch.where(accepted, tokens, chosen[:count])
        top_p_mass[:count].masked_fill_(accepted, 0)  # So that no later attempt is accepted.
        if noise is None or (top_p_mass.is_cpu and not top_p_mass.any()):  # No sync on a CPU.
            break
        tokens, drawn = _exponential_race(groups[: len(noise)], sums[: len(noise)], noise)
    return chosen


def _largest(probs: Tensor, count: int) -> Tensor:
    if probs.is_cpu:  # numpy's are vectorised, and some ten times as fast as torch's.
        top = np.partition(probs.numpy(), -count)[:, -count:]
        return torch.from_numpy(np.sort(top)[:, ::-1].copy())
    return probs.topk(count).values
