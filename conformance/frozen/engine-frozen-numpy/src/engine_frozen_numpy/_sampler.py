"""`engine.contract.Sampling`, a row at a time."""

from typing import Any

import numpy as np
from engine.contract import Adjustment, Sampling, StepResult


def sample(logits: Any, sampling: Sampling) -> StepResult:
    adjusted = logits.astype(np.float64)
    for change in sampling.adjustments:
        _adjust(adjusted[change.row], change)
    chosen = np.array([_choose(row, sampling, i) for i, row in enumerate(adjusted)], np.int32)
    if sampling.top_logprobs is None:
        return StepResult(token_ids=chosen)
    logprobs = logits - logits.max(-1, keepdims=True)
    logprobs -= np.log(np.exp(logprobs).sum(-1, keepdims=True))
    own = np.take_along_axis(logprobs, chosen[:, None], axis=1)
    top_ids = np.argsort(-logprobs, kind="stable")[:, : sampling.top_logprobs]
    return StepResult(
        token_ids=chosen,
        logprobs=own[:, 0],
        ranks=1 + (logprobs > own).sum(-1, dtype=np.int32),
        top_ids=top_ids.astype(np.int32),
        top_logprobs=np.take_along_axis(logprobs, top_ids, axis=1),
    )


def _adjust(row: Any, change: Adjustment) -> None:
    repeated, penalty = row[change.repeated_ids], change.repetition_penalty
    row[change.repeated_ids] = np.where(repeated > 0, repeated / penalty, repeated * penalty)
    row[change.bias_ids] += change.bias
    if change.allowed is not None:
        ids = np.arange(len(row))
        row[change.allowed[ids // 32] >> ids % 32 & 1 == 0] = -np.inf


def _choose(row: Any, sampling: Sampling, index: int) -> int:
    if sampling.forced_ids[index] >= 0:
        return int(sampling.forced_ids[index])
    if sampling.temperature[index] == 0:
        return int(row.argmax())
    ids = np.argsort(-row, kind="stable")[: sampling.top_k[index] or None]
    weights = np.exp((row[ids] - row[ids[0]]) / sampling.temperature[index])
    totals = weights[weights >= sampling.min_p[index]].cumsum()
    totals = totals[: 1 + totals.searchsorted(totals[-1] * sampling.top_p[index])]
    draw = np.random.default_rng(int(sampling.seeds[index])).random()
    return int(ids[totals.searchsorted(draw * totals[-1])])
