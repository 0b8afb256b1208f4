"""Cuts a batch into the query blocks that the attention kernel takes, on the host."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from engine.contract import Batch, Bucket

MAX_DECODE_QUERY_LEN = 8
"""A sequence with at most this many new tokens, as with drafts, uses the decode tile."""


class QueryBlocks(NamedTuple):
    """The work of one launch. In a graph, each number is a bound for all batches of the bucket."""

    table: Tensor
    """A row for each query block: its sequence, first token, number of tokens, first position, and
    the tokens of the query blocks before it. A row with no tokens is padding."""
    tokens: int
    max_tokens: int
    """Of one query block."""
    max_context_len: int
    active: int
    """The rows that are not padding. In a graph: the fewest that hold its tokens."""


def query_block_table(batch: Batch, sequences: NDArray[np.intp], size: int) -> NDArray[np.int32]:
    """`QueryBlocks.table` for those sequences' new tokens, `size` at a time."""
    lengths = batch.query_lens
    counts = -(-lengths[sequences] // size)
    owners = np.repeat(sequences, counts)
    offsets = (np.arange(len(owners)) - np.repeat(np.cumsum(counts) - counts, counts)) * size
    tokens = np.minimum(lengths[owners] - offsets, size)
    columns = (
        owners,
        batch.query_start[owners] + offsets,
        tokens,
        batch.past_lens[owners] + offsets,
        np.cumsum(tokens) - tokens,
    )
    return np.stack(columns, axis=1).astype(np.int32)


def longest_first(table: NDArray[np.int32]) -> NDArray[np.int32]:
    """Programs start in order, and the short ones then fill the gaps at the end."""
    return table[np.argsort(-table[:, 3])]


def max_query_blocks(bucket: Bucket, min_query_len: int, size: int) -> int:
    """For sequences of at least that many new tokens. Each may end in a one-token block."""
    sequences = min(bucket.sequences, bucket.tokens // min_query_len)
    return sequences + (bucket.tokens - sequences) // size if sequences else 0
