"""Choosing tokens from logits, on the device that holds them and without waiting for it."""

import math
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.contract import Adjustment, Sampling, StepResult
from engine.sdk._device import TorchDevice
from engine.sdk._random_sampling import RandomSampler


class Sampler:
    """All of `engine.contract.Sampling`, for logits that are on `device`."""

    def __init__(self, device: TorchDevice) -> None:
        self._device = device
        self._upload = device.upload
        self.__random_sampler = RandomSampler(device)
        self._chosen = torch.empty(0, dtype=torch.int32)

    def sample(self, logits: Tensor, sampling: Sampling) -> Future[StepResult]:
        """What `Worker.sample` returns, given logits `[R, vocab_size]`, which stay unchanged."""
        logits = logits.float()
        adjusted = self._adjust(logits, sampling.adjustments) if sampling.adjustments else logits
        chosen = _argmax(adjusted)
        # argmax picks a NaN if the row has one, so this one value shows whether the row is finite.
        largest = (
            logits.amax(-1) if sampling.adjustments else logits.gather(1, chosen[:, None])[:, 0]
        )
        if sampling.temperature.any():
            chosen = self.__random_sampler.draw(adjusted, chosen, sampling)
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
        starts = np.array([adjustment.row for adjustment in adjustments], np.int64) * vocab_size

        def flat_indices(ids: list[NDArray[np.int32]]) -> Tensor:
            return self._upload(np.repeat(starts, list(map(len, ids))) + np.concatenate(ids))

        repeated = [adjustment.repeated_ids for adjustment in adjustments]
        penalties = np.array(
            [adjustment.repetition_penalty for adjustment in adjustments], np.float32
        )
        indices, penalty = (
            flat_indices(repeated),
            self._upload(np.repeat(penalties, list(map(len, repeated)))),
        )
        before = flat.index_select(0, indices)
        after = torch.where(before > 0, before / penalty, before * penalty)
        # An extreme penalty overflows, and two infinities would make NaN.
        flat.index_copy_(0, indices, after.nan_to_num())

        bias = self._upload(np.concatenate([adjustment.bias for adjustment in adjustments]))
        flat.index_add_(0, flat_indices([adjustment.bias_ids for adjustment in adjustments]), bias)

        if masks := {c.row: c.allowed for c in adjustments if c.allowed is not None}:
            rows = self._upload(np.array(list(masks), np.int64))
            words = self._upload(np.stack(list(masks.values())))
            # A shift does not broadcast on every device.
            bits = words.unsqueeze(-1) & self._upload(np.int32(1) << np.arange(32, dtype=np.int32))
            forbidden = bits.flatten(1)[:, :vocab_size] == 0
            logits.index_copy_(0, rows, logits[rows].masked_fill_(forbidden, -math.inf))
        return logits


def _logprobs(logits: Tensor, chosen: Tensor, top: int) -> dict[str, Tensor]:
    logprobs = logits.log_softmax(-1)
    chosen_logprobs = logprobs.gather(1, chosen.unsqueeze(1))
    best = logprobs.topk(top)
    return {
        "logprobs": chosen_logprobs.squeeze(1),
        "ranks": (logprobs > chosen_logprobs).sum(-1, dtype=torch.int32) + 1,
        "top_ids": best.indices.int(),
        "top_logprobs": best.values,
    }


def _argmax(logits: Tensor) -> Tensor:
    # On the CPU numpy's is vectorised, and some ten times as fast as torch's.
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
