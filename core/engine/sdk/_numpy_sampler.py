"""Choosing tokens from logits in host memory, without torch.

All but the argmax goes row by row: a row fits the CPU's cache, and a step's logits do not.
"""

import itertools
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.contract import Adjustment, Sampling, StepResult
from engine.sdk._noise import exponential_noise, group_size, noise_offsets

_Floats = NDArray[np.float32]


class NumpySampler:
    """All of `engine.contract.Sampling`, with the same draws as `Sampler`. Since 1.1."""

    def __init__(self) -> None:
        self.__chosen = np.empty(0, np.int32)

    def sample(self, logits: NDArray[np.float32], sampling: Sampling) -> Future[StepResult]:
        """What `Worker.sample` returns, given logits `[R, vocab_size]`, which stay unchanged.

        The rows may be strided. The future is complete, and refers to none of the logits' memory.
        """
        # Over an axis, argmax would first copy strided rows.
        greedy = [row.argmax() for row in logits]
        chosen = np.array(greedy, np.int32)
        finite = np.isfinite([row[token] for row, token in zip(logits, greedy, strict=True)])
        if sampling.adjustments or np.count_nonzero(sampling.temperature):
            with np.errstate(all="ignore"):
                _choose(logits, sampling, finite, chosen)
        np.copyto(chosen, sampling.forced_ids, where=sampling.forced_ids >= 0)
        self.__chosen = chosen
        fields: dict[str, Any] = {}
        if sampling.top_logprobs is not None:
            with np.errstate(all="ignore"):
                fields = _logprobs(logits, chosen, sampling.top_logprobs)
        future: Future[StepResult] = Future()
        future.set_result(StepResult(token_ids=chosen, finite=finite, **fields))
        return future

    def carry(
        self, token_ids: NDArray[np.int32], carried_rows: NDArray[np.int32]
    ) -> NDArray[np.int32]:
        """`token_ids` with the last `sample`'s choices filled in, as `Batch.carried_rows` asks."""
        return np.where(carried_rows >= 0, self.__chosen[carried_rows], token_ids)


def _choose(
    logits: _Floats, sampling: Sampling, finite: NDArray[np.bool_], chosen: NDArray[np.int32]
) -> None:
    """Replace the likeliest token in `chosen` wherever a row is adjusted or random."""
    vocab_size = logits.shape[1]
    group_len = group_size(vocab_size)
    adjustments = {adjustment.row: adjustment for adjustment in sampling.adjustments}
    random_rows = set(np.flatnonzero(sampling.temperature).tolist())
    groups = np.zeros((group_len, group_len), np.float32)
    probs = groups.reshape(-1)[:vocab_size]
    for index in adjustments.keys() | random_rows:
        if not finite[index]:
            continue
        row = logits[index]
        if index in adjustments:
            row = _adjust(row, adjustments[index], out=probs)
            chosen[index] = row.argmax()
        if index in random_rows and np.isfinite(largest := row[chosen[index]]):
            np.subtract(row, largest, out=probs)
            probs /= sampling.temperature[index]
            np.exp(probs, out=probs)
            top_k, top_p = int(sampling.top_k[index]), float(sampling.top_p[index])
            _filter(probs, sampling.min_p[index], top_k, top_p)
            chosen[index] = _draw(groups, sampling.seeds[index : index + 1], 1 if top_k else top_p)


def _draw(groups: _Floats, seed: NDArray[np.uint64], top_p: float) -> int:
    """With top-p by rejection, as in `_random_sampling.py`, until a token is accepted."""
    group_len, sums = len(groups), groups.sum(-1)
    top_p_mass = sums.sum() * top_p
    for attempt in itertools.count():
        noise = exponential_noise(noise_offsets(seed, attempt)[0], 2 * group_len)
        group = (sums / noise[:group_len]).argmax()
        member = (groups[group] / noise[group_len:]).argmax()
        if top_p == 1 or (drawn := groups[group, member]) == 1:
            break
        groups *= groups > drawn
        if (sums := groups.sum(-1)).sum() < top_p_mass:
            break
    return int(group * group_len + member)


def _adjust(row: _Floats, adjustment: Adjustment, out: _Floats) -> _Floats:
    out[:] = row
    if adjustment.repeated_ids.size:
        before, penalty = out[adjustment.repeated_ids], np.float32(adjustment.repetition_penalty)
        after = np.where(before > 0, before / penalty, before * penalty)
        # An extreme penalty overflows, and two infinities would make NaN.
        out[adjustment.repeated_ids] = np.nan_to_num(after)
    out[adjustment.bias_ids] += adjustment.bias
    if adjustment.allowed is not None:
        mask = adjustment.allowed.astype("<i4").view(np.uint8)
        np.putmask(out, np.unpackbits(mask, count=len(out), bitorder="little") == 0, -np.inf)
    return out


def _filter(probs: _Floats, min_p: float, top_k: int, top_p: float) -> None:
    """Zero what min-p and top-k drop, and top-p after top-k. The likeliest token has 1."""
    threshold = min_p
    if top_k:
        kept = np.partition(probs, -top_k)[-top_k:]
        threshold = max(threshold, kept[0])
        if top_p < 1:
            descending = np.sort(kept[kept >= min_p])[::-1]
            total = descending.cumsum(dtype=np.float64)
            threshold = descending[total.searchsorted(total[-1] * top_p)]
    if threshold:
        probs *= probs >= threshold


def _logprobs(logits: _Floats, chosen: NDArray[np.int32], top: int) -> dict[str, Any]:
    count = len(logits)
    chosen_logprobs, ranks = np.empty(count, np.float32), np.empty(count, np.int32)
    top_ids, top_logprobs = np.empty((count, top), np.int32), np.empty((count, top), np.float32)
    for index, row in enumerate(logits):
        logprobs = row - row.max()
        logprobs -= np.log(np.exp(logprobs).sum())
        chosen_logprobs[index] = logprobs[chosen[index]]
        ranks[index] = np.count_nonzero(logprobs > chosen_logprobs[index]) + 1
        if top:
            best = np.argpartition(logprobs, -top)[-top:]
            top_ids[index] = best[np.lexsort((best, -logprobs[best]))]
            top_logprobs[index] = logprobs[top_ids[index]]
    return {
        "logprobs": chosen_logprobs,
        "ranks": ranks,
        "top_ids": top_ids,
        "top_logprobs": top_logprobs,
    }
