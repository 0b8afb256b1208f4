"""Turns each request's sampling parameters into rows of `Sampling`."""

import numpy as np

from engine.contract import Sampling
from engine.scheduling.budget import Chunk

# Odd, so that each position of a sequence gets another seed.
_SEED_STRIDE = 0xD1342543DE82EF95


def pack_sampling(chunks: list[Chunk], rows: int, vocab_size: int) -> Sampling:
    temperature, min_p = np.zeros(rows, np.float32), np.zeros(rows, np.float32)
    top_k, seeds = np.zeros(rows, np.int32), np.zeros(rows, np.uint64)
    top_p, forced_ids = np.empty(rows, np.float32), np.empty(rows, np.int32)
    top_p.fill(1)
    forced_ids.fill(-1)
    adjustments, wanted_logprobs = [], []
    mask_words = -(-vocab_size // 32)

    end_row = 0
    for sequence, _, end, count, scores, samples, drafts in chunks:
        params, first_row, end_row = sequence.params, end_row, end_row + count
        if scores:
            target = end - count + 1
            forced_ids[first_row : first_row + scores] = sequence.tokens(target, target + scores)
            wanted_logprobs.append(params.prompt_logprobs or 0)
        if not samples:
            continue
        if params.logprobs is not None:
            wanted_logprobs.append(params.logprobs)
        if not (sequence.is_random or sequence.penalties):
            continue
        for row in range(end_row - 1 - len(drafts), end_row):
            position = end + 1 - (end_row - row)
            if sequence.is_random:
                temperature[row], min_p[row] = params.temperature, params.min_p
                top_k[row] = params.top_k if 0 < params.top_k < vocab_size else 0
                top_p[row] = params.top_p
                seeds[row] = (sequence.seed + position * _SEED_STRIDE) % 2**64
            if penalties := sequence.penalties:
                generated = position - sequence.prompt_len
                # A grammar's mask is as long as the tokenizer's vocabulary, which may be longer.
                allowed = None if sequence.allowed is None else sequence.allowed[:mask_words]
                if adjustment := penalties.adjustment(row, generated, allowed):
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
