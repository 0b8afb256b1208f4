"""Turns each request's sampling parameters into rows of `Sampling`."""

import math

import numpy as np

from engine.contract import Adjustment, Sampling
from engine.scheduling.room import Chunk
from engine.scheduling.sequence import Sequence

# Dividing by less overflows, and the outcome is the greedy one anyway.
_LEAST_TEMPERATURE = 1e-5
# Odd, so that each position of a sequence gets another seed.
_SEED_STRIDE = 0xD1342543DE82EF95


def pack_sampling(chunks: list[Chunk], vocab_size: int) -> Sampling:
    count = sum(chunk.rows for chunk in chunks)
    temperature, min_p = np.zeros(count, np.float32), np.zeros(count, np.float32)
    top_k, top_p = np.zeros(count, np.int32), np.ones(count, np.float32)
    seeds, forced_ids = np.zeros(count, np.uint64), np.full(count, -1, np.int32)
    adjustments, wanted_logprobs = [], []

    end = 0
    for chunk in chunks:
        sequence, params = chunk.sequence, chunk.sequence.params
        first, end = end, end + chunk.rows
        if chunk.scores:
            target = chunk.end - chunk.rows + 1
            forced_ids[first : first + chunk.scores] = sequence.tokens[
                target : target + chunk.scores
            ]
            wanted_logprobs.append(params.prompt_logprobs or 0)
        if not chunk.samples:
            continue
        if params.logprobs is not None:
            wanted_logprobs.append(params.logprobs)
        for row in range(end - 1 - len(chunk.drafts), end):
            position = chunk.end + 1 - (end - row)
            if params.temperature >= _LEAST_TEMPERATURE and params.top_k != 1:
                temperature[row], min_p[row] = params.temperature, params.min_p
                top_k[row] = params.top_k if 0 < params.top_k < vocab_size else 0
                top_p[row] = params.top_p
                seeds[row] = (sequence.seed + position * _SEED_STRIDE) % 2**64
            if adjustment := _adjustment(sequence, row, generated=position - sequence.prompt_len):
                adjustments.append(adjustment)

    return Sampling(
        temperature=temperature,
        min_p=min_p,
        top_k=top_k,
        top_p=top_p,
        seeds=seeds,
        forced_ids=forced_ids,
        adjustments=tuple(adjustments),
        top_logprobs=min(max(wanted_logprobs), vocab_size) if wanted_logprobs else None,
    )


def _adjustment(sequence: Sequence, row: int, generated: int) -> Adjustment | None:
    params = sequence.params
    bias = dict(params.logit_bias or {})
    if params.presence_penalty or params.frequency_penalty:
        for token, count in sequence.output_counts.items():
            penalty = params.presence_penalty + params.frequency_penalty * count
            bias[token] = bias.get(token, 0) - penalty
    if generated < params.min_tokens:
        bias |= dict.fromkeys(sequence.stop_ids, -math.inf)
    if not bias and params.repetition_penalty == 1 and sequence.allowed is None:
        return None
    return Adjustment(
        row=row,
        repeated_ids=sequence.repeated_ids,
        repetition_penalty=params.repetition_penalty,
        bias_ids=np.fromiter(bias, np.int32),
        bias=np.fromiter(bias.values(), np.float32),
        allowed=sequence.allowed,
    )
