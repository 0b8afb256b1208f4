"""Cuts a batch into the spans that the attention kernel takes, on the host."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from engine.contract import Batch, Bucket

LONGEST_SHORT_QUERY = 8
"""A sequence with no more new tokens, as with drafts, takes the decode tile."""


class Spans(NamedTuple):
    """The work of one launch. In a graph, each number is a bound for all batches of the bucket."""

    table: Tensor
    """A row for each span: its sequence, first token, number of tokens, first position, and the
    tokens of the spans before it. A span of no tokens is padding."""
    tokens: int
    longest_span: int
    longest_context: int
    busy: int
    """The spans that are not padding. In a graph: the fewest that hold its tokens."""


def cut(batch: Batch, sequences: NDArray[np.intp], size: int) -> NDArray[np.int32]:
    """`Spans.table` for those sequences' new tokens, `size` at a time."""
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


def most_spans(bucket: Bucket, shortest_query: int, size: int) -> int:
    """Of the sequences with at least that many new tokens. Each may end in a span of one token."""
    sequences = min(bucket.sequences, bucket.tokens // shortest_query)
    return sequences + (bucket.tokens - sequences) // size if sequences else 0
