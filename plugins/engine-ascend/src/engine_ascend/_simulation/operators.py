"""Stand-ins for `torch.ops.npu`, which refuse what the vendor's documentation does not allow.

They keep the vendor's argument names and defaults, and have a namespace of their own, so that they
can live beside the real ones.
"""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from engine.contract import SCRATCH_BLOCK

Function = TypeVar("Function", bound=Callable[..., Any])

NAMESPACE = torch.ops.npu_stand_in
_LIBRARY = torch.library.Library("npu_stand_in", "DEF")
_HALF = (torch.float16, torch.bfloat16)


def _operator(signature: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _LIBRARY.define(function.__name__ + signature)
        _LIBRARY.impl(function.__name__, function, "CPU")
        return function

    return register


def require(holds: object, limit: str) -> None:
    if not holds:
        raise AssertionError(f"An NPU requires that {limit}.")


def _require_floats(*tensors: Tensor) -> None:
    require(tensors[0].dtype in (*_HALF, torch.float32), "inputs are floats of 16 or 32 bits")
    require(len({tensor.dtype for tensor in tensors}) == 1, "inputs have one dtype")
    require(all(tensor.numel() for tensor in tensors), "inputs are not empty")


def _require_contiguous(*tensors: Tensor) -> None:
    require(all(tensor.is_contiguous() for tensor in tensors), "inputs are contiguous")


@_operator("(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    _require_floats(x, gamma)
    require(x.ndim >= 2 and gamma.shape == x.shape[-1:], "gamma spans the last of several axes")
    rstd = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)
    return (x * rstd * gamma).to(x.dtype), rstd


@_operator("(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)")
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    _require_floats(x1, x2)
    require(x1.shape == x2.shape, "the terms have one shape")
    total = x1 + x2
    return *npu_rms_norm(total, gamma, epsilon), total


@_operator("(Tensor self, int dim=-1) -> Tensor")
def npu_swiglu(x: Tensor, dim: int = -1) -> Tensor:
    _require_floats(x)
    _require_contiguous(x)
    require(x.shape[dim] % 2 == 0, "the halved axis is even")
    gate, up = x.float().chunk(2, dim)
    return (functional.silu(gate) * up).to(x.dtype)


@_operator("(Tensor self, Tensor r1, Tensor r2) -> Tensor")
def npu_rotary_mul(x: Tensor, r1: Tensor, r2: Tensor) -> Tensor:
    _require_floats(x, r1, r2)
    require(x.ndim == 4, "the layout is BSND")
    batch, tokens, heads, width = x.shape
    require(r1.shape == r2.shape == (1, tokens, 1, width), "cos and sin are 1S1D")
    require(width % 2 == 0 and width < 896, "the rotated width is even and under 896")
    require(max(batch, heads) < 1000, "batch and heads are under 1000")
    first, second = x.float().chunk(2, -1)
    return (x.float() * r1 + torch.cat([-second, first], -1) * r2).to(x.dtype)


@_operator(
    "(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping,"
    " *, str? cache_mode='PA_NZ') -> ()"
)
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    cache_mode: str | None = "PA_NZ",
) -> None:
    _require_floats(key, value, key_cache, value_cache)
    _require_contiguous(key, value, key_cache, value_cache, slot_mapping)
    require(cache_mode in ("Norm", None), "cache_mode is Norm for a cache in plain layout")
    require(key.ndim == 3 and key.shape == value.shape, "key and value are [T, heads, size]")
    require(
        key_cache.shape == value_cache.shape and key_cache.shape[2:] == key.shape[1:],
        "the caches are [blocks, block_size, heads, size]",
    )
    require(slot_mapping.dtype in (torch.int32, torch.int64), "slots are int32 or int64")
    require(slot_mapping.shape == key.shape[:1], "each token has a slot")
    blocks, block_size = key_cache.shape[:2]
    require(0 <= slot_mapping.min() <= slot_mapping.max() < blocks * block_size, "slots exist")
    # What a repeated slot holds afterwards is undefined, which is harmless in the scratch block.
    kept = slot_mapping[slot_mapping // block_size != SCRATCH_BLOCK]
    require(len(kept.unique()) == len(kept), "slots are unique")
    key_cache.flatten(0, 1)[slot_mapping] = key
    value_cache.flatten(0, 1)[slot_mapping] = value


@_operator(
    "(Tensor query, Tensor key, Tensor value, *, Tensor? atten_mask=None,"
    " SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None,"
    " Tensor? block_table=None, int num_heads=1, float scale=1.0, str input_layout='BSH',"
    " int num_key_value_heads=0, int sparse_mode=0, int block_size=0) -> (Tensor, Tensor)"
)
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    atten_mask: Tensor,
    actual_seq_lengths: list[int],
    actual_seq_lengths_kv: list[int],
    block_table: Tensor,
    num_heads: int = 1,
    scale: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    block_size: int = 0,
) -> tuple[Tensor, Tensor]:
    """Only its paged, causal form."""
    require(query.dtype in _HALF, "attention is in float16 or bfloat16")
    _require_floats(query, key, value)
    _require_contiguous(query, key, value, atten_mask, block_table)
    require(input_layout == "TND" and query.ndim == 3, "packed queries have the layout TND")
    tokens, heads, size = query.shape
    kv_heads = num_key_value_heads or num_heads
    require(size in (128, 192), "heads are of size 128 or 192")
    require(heads == num_heads <= 256, "num_heads is the query's, and at most 256")
    require(heads % kv_heads == 0 and heads <= 64 * kv_heads, "groups are even and at most 64")
    require(block_size in (128, 256, 384, 512), "block_size is a multiple of 128, up to 512")
    require(
        key.shape == value.shape and key.shape[1:] == (block_size, kv_heads * size),
        "the caches are [blocks, block_size, kv_heads * size]",
    )
    require(
        sparse_mode == 3 and torch.equal(atten_mask, _causal_mask()),
        "causal attention has sparse_mode 3, and a mask of 2048 x 2048 with 1 above the diagonal",
    )
    spans = list(pairwise([0, *actual_seq_lengths]))
    require(
        all(start <= end for start, end in spans) and actual_seq_lengths[-1] == tokens,
        "query lengths are cumulative",
    )
    require(block_table.dtype == torch.int32 and block_table.ndim == 2, "block_table is 2-D int32")
    require(
        len(spans) == len(actual_seq_lengths_kv) == len(block_table) <= 4096,
        "at most 4096 sequences each have two lengths and a row of blocks",
    )
    needed = [-(-length // block_size) for length in actual_seq_lengths_kv]
    require(max(needed) <= block_table.shape[1], "block_table covers each context")
    require(sum(needed) <= len(key), "the cache has as many blocks as the contexts add up to")
    require(0 <= block_table.min() <= block_table.max() < len(key), "blocks exist")

    out = torch.empty_like(query)
    for row, ((start, end), length) in enumerate(zip(spans, actual_seq_lengths_kv, strict=True)):
        require(end - start <= length <= 262144, "a context holds its query, and is under 256K")
        blocks = block_table[row, : needed[row]]
        k, v = (part[blocks].view(-1, kv_heads, size)[:length] for part in (key, value))
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        q, k, v = (part.float().transpose(0, 1) for part in (query[start:end], k, v))
        out[start:end] = functional.scaled_dot_product_attention(
            q[None], k[None], v[None], attn_mask=visible, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)
    return out, torch.empty(0)


@cache
def _causal_mask() -> Tensor:
    return torch.ones(2048, 2048, dtype=torch.int8).triu(1)
