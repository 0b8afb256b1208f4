"""`Batch.attention_ends` as PagedAttention's inputs for image tokens and for tree masks."""

from typing import Any, NamedTuple

import numpy as np

from engine.contract import Batch, EngineError


class Spans(NamedTuple):
    """Arrays, or the graph's parameters for them. The fields have the operator's names."""

    token_type_ids: Any
    """A sequence's consecutive tokens of type 1 all see each other, whatever the window."""
    qq_bias: Any
    """Square masks over the first new tokens of some sequences, end to end. A 0 hides a key."""
    qq_bias_begins: Any


def plan(batch: Batch, window: int | None) -> Spans:
    ends = batch.positions + 1 if batch.attention_ends is None else batch.attention_ends
    ahead = ends - batch.positions - 1
    has_next = ahead > 0
    in_span = has_next | np.roll(has_next, 1)
    _check_spans_are_separate(batch, ends, in_span)
    sizes, masks = np.zeros(len(batch.query_start), np.int32), [np.empty(0, np.uint8)]
    if window is not None:
        # Only a span that is longer than the window needs a mask.
        last_tokens = np.flatnonzero(ahead >= window)
        last_tokens += ahead[last_tokens]
        owners = np.searchsorted(batch.query_start, last_tokens, "right") - 1
        np.maximum.at(sizes, owners + 1, last_tokens + 1 - batch.query_start[owners])
        if np.square(sizes, dtype=np.int64).sum() > np.iinfo(np.int32).max:
            raise EngineError(
                "The attention masks of this step overflow OpenVINO's 32-bit offsets. "
                "Lower --max-num-batched-tokens to 32768."
            )
        masks += [~np.tri(size, k=-window, dtype=bool).ravel() for size in sizes[sizes > 0]]
    return Spans(
        in_span.astype(np.int32), np.concatenate(masks), np.cumsum(sizes**2, dtype=np.int32)
    )


def _check_spans_are_separate(batch: Batch, ends: Any, in_span: Any) -> None:
    merged = in_span[:-1] & in_span[1:] & (ends[:-1] != ends[1:])
    merged[batch.query_start[1:-1] - 1] = False
    if merged.any():
        raise EngineError(
            "OpenVINO's attention would merge two bidirectional spans that have no token between "
            "them. Use --platform cpu."
        )
