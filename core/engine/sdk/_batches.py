"""Arithmetic on batches and buckets, on the host."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from engine.contract import SCRATCH_BLOCK, Batch, Bucket

# Rough costs, in units of one token's matrix products. They follow from the sizes of
# Llama-3.1-8B and 70B on a chip that does some 250 operations for each byte that it reads.
_WEIGHT_READ_COST = 256
_KV_READ_COST = 1 / 256
_ATTENTION_SCORE_COST = 1 / 8192


def padded(array: NDArray[np.int32], *shape: int, fill: int = 0) -> NDArray[np.int32]:
    """`array` in the leading corner of a new array of that shape."""
    result = np.full(shape, fill, array.dtype)
    result[tuple(slice(size) for size in array.shape)] = array
    return result


def token_embeddings(batch: Batch, tokens: int, width: int) -> NDArray[np.float32]:
    """`ModelInputs.input_embeddings` on the host."""
    result = np.zeros((tokens, width), np.float32)
    if batch.input_embeddings is not None:
        result[batch.embedding_rows] = batch.input_embeddings
    return result


def token_lora_slots(batch: Batch, tokens: int) -> NDArray[np.int32]:
    """`ModelInputs.lora_slots` on the host."""
    if batch.lora_slots is None:
        return np.zeros(tokens, np.int32)
    return padded(np.repeat(batch.lora_slots, batch.query_lens), tokens)


def token_slots(batch: Batch, block_size: int, bucket: Bucket | None = None) -> NDArray[np.int32]:
    """Where each token's key and value go, as `block * block_size + offset`.

    With a bucket, its padding follows, spread over the scratch block.
    """
    sequences = np.repeat(np.arange(len(batch.past_lens)), batch.query_lens)
    blocks, offsets = np.divmod(batch.positions, block_size)
    slots = batch.block_tables[sequences, blocks] * block_size + offsets
    if bucket is not None:
        padding = np.arange(bucket.tokens - len(slots)) % block_size
        slots = np.concatenate([slots, SCRATCH_BLOCK * block_size + padding])
    return np.asarray(slots, np.int32)


def step_cost(bucket: Bucket) -> float:
    """Proportional to the time of a step that computes all of the bucket's padding."""
    per_position = bucket.sequences * _KV_READ_COST + bucket.tokens * _ATTENTION_SCORE_COST
    return _WEIGHT_READ_COST + bucket.tokens + bucket.context_len * per_position


def smallest_bucket(buckets: Iterable[Bucket], batch: Batch) -> Bucket | None:
    """The cheapest bucket that holds the batch, or None if none does. Since 1.1.

    The cost counts tokens and the contexts that they read, as core's scheduler does.
    """
    query_len, context_len = int(batch.query_lens.max()), int(batch.context_lens.max())
    fitting = (
        bucket
        for bucket in buckets
        if len(batch.past_lens) <= bucket.sequences
        and query_len <= bucket.query_len
        and len(batch.token_ids) <= bucket.tokens
        and context_len <= bucket.context_len
        and len(batch.logit_rows) <= bucket.logit_rows
    )
    return min(fitting, key=lambda b: (step_cost(b), b.logit_rows), default=None)


def scratch_batch(query_lens: list[int], block_size: int, *, logit_rows: int = 0) -> Batch:
    """A batch for warming up, which touches only the scratch block."""
    query_start = np.cumsum([0, *query_lens], dtype=np.int32)
    last_rows = query_start[1:] - 1
    other_rows = np.setdiff1d(np.arange(query_start[-1], dtype=np.int32), last_rows)
    width = -(-max(query_lens) // block_size)
    return Batch(
        token_ids=np.zeros(query_start[-1], np.int32),
        positions=np.concatenate([np.arange(length, dtype=np.int32) for length in query_lens]),
        query_start=query_start,
        past_lens=np.zeros(len(query_lens), np.int32),
        block_tables=np.full((len(query_lens), width), SCRATCH_BLOCK, np.int32),
        logit_rows=np.union1d(last_rows, other_rows[: max(0, logit_rows - len(last_rows))]),
    )
