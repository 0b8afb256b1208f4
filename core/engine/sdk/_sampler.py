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
from engine.sdk._draw import Drawer


class Sampler:
    """All of `engine.contract.Sampling`, for logits that are on `device`."""

    def __init__(self, device: TorchDevice) -> None:
        self._device = device
        self._upload = device.upload
        self.__drawer = Drawer(device)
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
        if sampling.temperature.any():
            chosen = self.__drawer.draw(adjusted, chosen, sampling)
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


def _argmax(logits: Tensor) -> Tensor:
    # On the CPU numpy's is vectorised, and some ten times as fast as torch's.
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
