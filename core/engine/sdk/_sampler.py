"""Choosing tokens from logits, on the device that holds them and without waiting for it."""

import math
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from engine.contract import Adjustment, Sampling, StepResult
from engine.sdk._device import TorchDevice
from engine.sdk._noise import exponential_noise, group_size

# A GPU's sort takes about ten times the memory of what it sorts.
_ROWS_SORTED_AT_ONCE = 32


class Sampler:
    """All of `engine.contract.Sampling`, for logits that are on `device`."""

    def __init__(self, device: TorchDevice) -> None:
        self._device = device
        self._upload = device.upload
        self._chosen = torch.empty(0, dtype=torch.int32)

    def sample(self, logits: Tensor, sampling: Sampling) -> Future[StepResult]:
        """What `Worker.sample` returns, given logits `[R, vocab_size]`, which stay unchanged."""
        logits = logits.float()
        adjusted = self._adjust(logits, sampling.adjustments) if sampling.adjustments else logits
        chosen = _argmax(adjusted)
        # An argmax takes NaN for the largest.
        largest = (
            logits.amax(-1) if sampling.adjustments else logits.gather(1, chosen[:, None])[:, 0]
        )
        if (random_rows := np.flatnonzero(sampling.temperature)).size:
            rows = self._upload(random_rows)
            weights = self._weights(adjusted.index_select(0, rows), sampling, random_rows)
            chosen.index_copy_(0, rows, self._draw(weights, sampling.seeds[random_rows]))
        if sampling.forced_ids.max() >= 0:
            forced = self._upload(sampling.forced_ids)
            chosen = torch.where(forced >= 0, forced, chosen)
        self._chosen = chosen.int()
        fields = {"token_ids": self._chosen, "finite": largest.isfinite()}
        if sampling.top_logprobs is not None:
            fields |= _logprobs(logits, chosen, sampling.top_logprobs)
        return self._device.download(fields, StepResult)

    def carry(self, token_ids: Tensor, carried_rows: NDArray[np.int32]) -> Tensor:
        """`token_ids` with the last `sample`'s choices filled in, as `Batch.carried_rows` asks."""
        rows = self._upload(carried_rows)
        return torch.where(rows >= 0, self._chosen.index_select(0, rows.clamp(min=0)), token_ids)

    def _adjust(self, logits: Tensor, adjustments: Sequence[Adjustment]) -> Tensor:
        logits = logits.clone(memory_format=torch.contiguous_format)
        flat, vocab_size = logits.view(-1), logits.shape[1]
        starts = np.array([change.row for change in adjustments], np.int64) * vocab_size

        def places(ids: list[NDArray[np.int32]]) -> Tensor:
            return self._upload(np.repeat(starts, list(map(len, ids))) + np.concatenate(ids))

        repeated = [change.repeated_ids for change in adjustments]
        penalties = np.array([change.repetition_penalty for change in adjustments], np.float32)
        at, penalty = places(repeated), self._upload(np.repeat(penalties, list(map(len, repeated))))
        before = flat.index_select(0, at)
        after = torch.where(before > 0, before / penalty, before * penalty)
        # An extreme penalty overflows, and two infinities would make NaN.
        flat.index_copy_(0, at, after.nan_to_num())

        bias = self._upload(np.concatenate([change.bias for change in adjustments]))
        flat.index_add_(0, places([change.bias_ids for change in adjustments]), bias)

        if masks := {c.row: c.allowed for c in adjustments if c.allowed is not None}:
            rows = self._upload(np.array(list(masks), np.int64))
            words = self._upload(np.stack(list(masks.values())))
            # A shift does not broadcast on every device.
            bits = words.unsqueeze(-1) & self._upload(np.int32(1) << np.arange(32, dtype=np.int32))
            forbidden = bits.flatten(1)[:, :vocab_size] == 0
            logits.index_copy_(0, rows, logits[rows].masked_fill_(forbidden, -math.inf))
        return logits

    def _weights(self, logits: Tensor, sampling: Sampling, rows: NDArray[np.intp]) -> Tensor:
        """Probabilities after the filters, scaled so that the likeliest token has 1."""
        temperature, min_p, top_k, top_p = (
            values[rows, None]
            for values in (sampling.temperature, sampling.min_p, sampling.top_k, sampling.top_p)
        )
        weights = logits.sub_(logits.amax(-1, keepdim=True)).div_(self._upload(temperature)).exp_()
        if min_p.any():
            weights.mul_(weights >= self._upload(min_p))
        if top_k.any() or (top_p < 1).any():
            limit = np.where(top_k > 0, top_k, weights.shape[1])
            largest = _largest(weights, int(limit.max()))
            in_top_k = self._upload(np.arange(largest.shape[1])) < self._upload(limit)
            total = (largest * in_top_k).cumsum(-1)
            # Twice the total stands for "off": in floats the sum is complete before its last term.
            wanted = total[:, -1:] * self._upload(np.where(top_p < 1, top_p, np.float32(2)))
            last_kept = ((total < wanted) & in_top_k)[:, :-1].sum(-1, keepdim=True)
            last_kept = torch.minimum(last_kept, self._upload(limit - 1))
            weights.mul_(weights >= largest.gather(1, last_kept))
        return weights

    def _draw(self, weights: Tensor, seeds: NDArray[np.uint64]) -> Tensor:
        """The race that `_noise` describes."""
        count, vocab_size = weights.shape
        side = group_size(vocab_size)
        groups = functional.pad(weights, (0, side * side - vocab_size)).view(count, side, side)
        noise = self._upload(exponential_noise(seeds, 2 * side))
        group = (groups.sum(-1) / noise[:, :side]).argmax(-1)
        members = groups.gather(1, group.view(count, 1, 1).expand(count, 1, side)).squeeze(1)
        # With NaN among the weights the padding may win, and the next step may be fed the token.
        return (group * side + (members / noise[:, side:]).argmax(-1)).clamp_(max=vocab_size - 1)


def _logprobs(logits: Tensor, chosen: Tensor, top: int) -> dict[str, Tensor]:
    logprobs = logits.log_softmax(-1)
    of_chosen = logprobs.gather(1, chosen.unsqueeze(1))
    best = logprobs.topk(top)
    return {
        "logprobs": of_chosen.squeeze(1),
        "ranks": (logprobs > of_chosen).sum(-1, dtype=torch.int32) + 1,
        "top_ids": best.indices.int(),
        "top_logprobs": best.values,
    }


# On the CPU numpy's argmax and sort are vectorised, and some ten times as fast as torch's.


def _argmax(logits: Tensor) -> Tensor:
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def _largest(weights: Tensor, count: int) -> Tensor:
    if weights.is_cpu:
        return torch.from_numpy(np.sort(weights.numpy())[:, : -count - 1 : -1].copy())
    return torch.cat([rows.topk(count).values for rows in weights.split(_ROWS_SORTED_AT_ONCE)])
