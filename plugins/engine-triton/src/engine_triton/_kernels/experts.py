# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""MoE routing: top-k, a sort by expert, and the weighted sum. No host sync, so graphs capture it.

In torch this takes some twenty launches a layer, which for one token is longer than the products.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_triton._tiles import next_power_of_2

_SCORES_PER_PROGRAM = 2048
# `_sort_few` sorts up to this many rows by comparing all pairs. A program has as many experts.
_FEW_ROWS = 64
_COMBINE_COLUMNS = 1024


class Routing(NamedTuple):
    """Row `t * top_k + i` belongs to token t and its i-th expert."""

    weights: Tensor
    """float32 `[T, top_k]`"""
    order: Tensor
    """`[T * top_k]`: the rows, sorted by expert."""
    starts: Tensor
    """`[E + 1]`: where each expert's rows begin in `order`."""


@triton.jit(do_not_specialize=["count"])
def _top_k(
    weights,
    chosen,
    scores,
    count,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PADDED_K: tl.constexpr,
    TOKENS: tl.constexpr,
):
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    experts, choices = tl.arange(0, PADDED_EXPERTS)[None, :], tl.arange(0, PADDED_K)[None, :]
    offsets = tl.minimum(tokens, count - 1) * EXPERTS + experts
    probs = tl.load(scores + offsets, experts < EXPERTS, other=float("-inf")).to(tl.float32)
    if SOFTMAX:
        probs = tl.exp(probs - tl.max(probs, 1)[:, None])
        probs /= tl.sum(probs, 1)[:, None]
    # Compared by their bits, so that a token that is NaN still gets experts that exist.
    keys = tl.where(experts < EXPERTS, probs.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    top_weights = tl.full([TOKENS, PADDED_K], 0.0, tl.float32)
    indices = tl.full([TOKENS, PADDED_K], 0, tl.int32)
    for choice in range(TOP_K):
        key, index = tl.max(keys, 1, return_indices=True)
        top_weights = tl.where(
            choices == choice, key.to(tl.float32, bitcast=True)[:, None], top_weights
        )
        indices = tl.where(choices == choice, index[:, None], indices)
        keys = tl.where(experts == index[:, None], -1, keys)
    if RENORMALIZE:
        top_weights /= tl.sum(top_weights, 1)[:, None]
    store_mask = (tokens < count) & (choices < TOP_K)
    tl.store(weights + tokens * TOP_K + choices, top_weights, store_mask)
    tl.store(chosen + tokens * TOP_K + choices, indices, store_mask)


@triton.jit(do_not_specialize=["count"])
def _sort_few(order, starts, chosen, count, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """The last program writes `order`, and the others a part of `starts` each."""
    rows = tl.arange(0, ROWS)
    keys = tl.load(chosen + rows, rows < count, other=EXPERTS) * ROWS + rows
    experts = tl.program_id(0) * ROWS + rows
    if tl.program_id(0) == tl.num_programs(0) - 1:
        ranks = tl.sum((keys[None, :] < keys[:, None]).to(tl.int32), 1)
        tl.store(order + ranks, rows, rows < count)
    else:
        rows_before = tl.sum((keys[None, :] < experts[:, None] * ROWS).to(tl.int32), 1)
        tl.store(starts + experts, rows_before, experts <= EXPERTS)


@triton.jit
def _combine(
    out,
    x,
    weights,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_K: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    choices = tl.arange(0, PADDED_K)[:, None]
    rows = token * TOP_K + choices
    row_weights = tl.load(weights + rows, choices < TOP_K, other=0.0)
    # A token may have fewer than top_k experts. The others may overflow, and 0 * inf is NaN.
    mask = (row_weights != 0) & (columns < WIDTH)[None, :]
    values = tl.load(x + rows * WIDTH + columns[None, :], mask, other=0.0).to(tl.float32)
    total = tl.sum(values * row_weights, 0).to(out.dtype.element_ty)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def route(scores: Tensor, top_k: int, softmax: bool = False, renormalize: bool = False) -> Routing:
    """Without `softmax`, the scores `[T, E]` are the weights, and none is negative."""
    tokens, experts = scores.shape
    weights = scores.new_empty(tokens, top_k, dtype=torch.float32)
    chosen = scores.new_empty(tokens * top_k, dtype=torch.int32)
    tokens_per_program = max(1, _SCORES_PER_PROGRAM // next_power_of_2(max(experts, 64)))
    _top_k[(-(-tokens // tokens_per_program),)](
        weights,
        chosen,
        scores.contiguous(),
        tokens,
        EXPERTS=experts,
        TOP_K=top_k,
        SOFTMAX=softmax,
        RENORMALIZE=renormalize,
        PADDED_EXPERTS=next_power_of_2(experts),
        PADDED_K=next_power_of_2(top_k),
        TOKENS=tokens_per_program,
    )
    if len(chosen) > _FEW_ROWS:
        sorted_experts, order = chosen.sort()
        expert_ids = torch.arange(experts + 1, dtype=torch.int32, device=scores.device)
        return Routing(
            weights, order, torch.searchsorted(sorted_experts, expert_ids, out_int32=True)
        )
    order, starts = chosen.new_empty(len(chosen), dtype=torch.int64), chosen.new_empty(experts + 1)
    programs = experts // _FEW_ROWS + 2
    _sort_few[(programs,)](order, starts, chosen, len(chosen), experts, _FEW_ROWS)
    return Routing(weights, order, starts)


def combine(x: Tensor, routing: Routing) -> Tensor:
    """For each token, the sum of its rows times their weights."""
    (tokens, top_k), width = routing.weights.shape, x.shape[1]
    out = x.new_empty(tokens, width)
    columns = min(next_power_of_2(width), _COMBINE_COLUMNS)
    _combine[tokens, -(-width // columns)](
        out, x.contiguous(), routing.weights, width, top_k, next_power_of_2(top_k), columns
    )
    return out
