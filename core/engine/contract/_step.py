"""The data of one step. T counts tokens, S sequences and R rows of logits."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

SCRATCH_BLOCK = 0
"""Never given to a sequence. Padding writes here, since a slot of -1 would hit real data.
Slot 0 of the recurrent state is scratch in the same way."""


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The new tokens of some sequences, packed end to end. It is complete in itself.

    Position p of sequence s lives in block `block_tables[s, p // block_size]`, at offset
    `p % block_size`. Sequences may share blocks that they only read. Whatever lies past a
    sequence's last position is stale, may be NaN, and must not reach the result.
    """

    token_ids: NDArray[np.int32]
    """[T]"""
    positions: NDArray[np.int32]
    """[T]"""
    query_start: NDArray[np.int32]
    """[S + 1]: sequence s owns tokens `query_start[s]` to `query_start[s + 1]`, at least one."""
    past_lens: NDArray[np.int32]
    """[S]: tokens that earlier steps wrote to the cache."""
    block_tables: NDArray[np.int32]
    """[S, blocks of the longest], filled up with `SCRATCH_BLOCK`."""
    logit_rows: NDArray[np.int32]
    """[R]: the tokens whose logits are wanted, ascending. Each sequence's last is among them."""
    carried_rows: NDArray[np.int32] | None = None
    """[T], with `Feature.OVERLAP`: where not -1, the token is what the previous step chose in
    that row, and `token_ids` holds a placeholder."""
    group_tables: tuple[NDArray[np.int32], ...] = ()
    """With `Feature.CACHE_GROUPS`: tables like `block_tables`, which is group 0's, for the groups
    from 1 on. This field and those below are since 1.1."""
    rope_positions: NDArray[np.int32] | None = None
    """[T], with `Feature.ROPE_POSITIONS`, where they differ from `positions`."""
    read_slots: NDArray[np.int32] | None = None
    """[S], for a model with `states`: the slot that holds the state after the past tokens. Where
    `past_lens` is 0 the state is zeros, and the slot is stale. Sequences may read the same one."""
    write_slots: NDArray[np.int32] | None = None
    """[S]: the slot for the state after the new tokens. No other sequence of the batch reads or
    writes it. If it is not the sequence's read slot, that one must stay as it is."""
    attention_ends: NDArray[np.int32] | None = None
    """[T], with `Feature.BIDIRECTIONAL_ATTENTION`: in a `bidirectional` layer a token sees the
    positions before this one. For the tokens of a span, which all see each other, it is the span's
    end; for any other, its position + 1. A span lies within the step, and two spans of one sequence
    have a token between them. None is causal."""
    input_embeddings: NDArray[np.float32] | None = None
    """[N, `ModelSpec.input_size`], with `Feature.INPUT_EMBEDDINGS`. None is no rows."""
    embedding_rows: NDArray[np.int32] | None = None
    """[N], ascending: the tokens to which `input_embeddings` belong."""
    lora_slots: NDArray[np.int32] | None = None
    """[S], with `Feature.LORA`: each sequence's adapter. Slot 0 is none, and so is None."""

    def for_group(self, group: int) -> "Batch":
        """The batch as the layers of one cache group see it, to hand to `AttentionBackend.plan`."""
        tables = self.group_tables[group - 1] if group else self.block_tables
        return replace(self, block_tables=tables, group_tables=())

    @property
    def query_lens(self) -> NDArray[np.int32]:
        """[S]: new tokens."""
        return self.query_start[1:] - self.query_start[:-1]

    @property
    def context_lens(self) -> NDArray[np.int32]:
        """[S]: past and new tokens."""
        return self.past_lens + self.query_lens


@dataclass(frozen=True, kw_only=True)
class Adjustment:
    """Changes to one row of logits, in the order of the fields. Ids are unique in each array.

    Core folds presence and frequency penalties, `logit_bias` and `min_tokens` into `bias`.
    """

    row: int
    repeated_ids: NDArray[np.int32]
    repetition_penalty: float
    """Divides the positive logits of `repeated_ids`, and multiplies the negative ones."""
    bias_ids: NDArray[np.int32]
    bias: NDArray[np.float32]
    """Added to the logits of `bias_ids`. It may be minus infinity."""
    allowed: NDArray[np.int32] | None = None
    """Token t may be chosen only if bit `t % 32` of `allowed[t // 32]` is set."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to choose a token in each row: adjust, divide by the temperature, filter, draw.

    The filters apply in the order min-p, top-k, top-p. Every array has R entries.
    """

    temperature: NDArray[np.float32]
    """0 takes the largest logit."""
    min_p: NDArray[np.float32]
    """Drops tokens less likely than this share of the likeliest. 0 is off."""
    top_k: NDArray[np.int32]
    """0 is off. It is less than the vocabulary's size."""
    top_p: NDArray[np.float32]
    """Keeps the fewest likeliest tokens that hold this much probability. 1 is off."""
    seeds: NDArray[np.uint64]
    """A row's draw depends on this and its logits alone. Core changes it for each position."""
    forced_ids: NDArray[np.int32]
    """Where not -1, the row chooses this token. That is how a prompt is scored."""
    adjustments: tuple[Adjustment, ...] = ()
    top_logprobs: int | None = None
    """None if no logprobs are wanted; else K, the number of likeliest tokens to report."""


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """The chosen tokens and, if asked for, logprobs of the logits before any adjustment."""

    token_ids: NDArray[np.int32]
    """[R]"""
    logprobs: NDArray[np.float32] | None = None
    """[R], of the chosen tokens."""
    ranks: NDArray[np.int32] | None = None
    """[R]: 1 plus the number of likelier tokens."""
    top_ids: NDArray[np.int32] | None = None
    """[R, K], likeliest first."""
    top_logprobs: NDArray[np.float32] | None = None
    """[R, K]"""
    finite: NDArray[np.bool_] | None = None
    """[R]: False where a logit is NaN or the largest is infinite. Core then fails that request.

    The row's token must still be in the vocabulary, since the next step may carry it. None means
    that the worker does not check. Since 1.1.
    """
