"""Attention over one long context, a tile of keys at a time, joined by an online softmax."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.contract import LayerSpec

_TILE = 2048
# Without a fused kernel a tile's scores are in memory, for all heads.
_MAX_SCORES = 1 << 24
# Finite, also in float16: a query may see nothing of a tile, and infinity would make that NaN.
_MASKED_SCORE = -60000.0


class LongSequence(NamedTuple):
    tokens: slice
    past_len: int
    blocks: Tensor
    ends: Tensor
    """[T, 1]: each token sees the positions before this one."""
    first_end: int


def attend_in_tiles(
    layer: LayerSpec,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None,
    sequence: LongSequence,
) -> Tensor:
    """`keys` and `values` are the whole cache, `[blocks, block_size, kv_heads, head_size]`."""
    count, block_size, window = len(q), keys.shape[1], layer.window
    past, end = sequence.past_len, sequence.past_len + count
    unfused_tile = max(64, min(_TILE, _MAX_SCORES // (count * layer.heads)))
    tile = _TILE if _has_fused_kernel(layer, q) else unfused_tile
    # [kv_heads, heads that share one, T, head_size]
    q = q.unflatten(1, (layer.kv_heads, -1)).permute(1, 2, 0, 3).contiguous()
    query_positions = torch.arange(past, end, device=q.device).unsqueeze(1)
    out = torch.zeros_like(q, dtype=torch.float32)
    total_lse = torch.full_like(out[..., :1], -torch.inf)
    if sinks is not None:
        total_lse[:] = sinks.view(layer.kv_heads, -1, 1, 1)
    # From the end, so that few tiles reach the new tokens and need a mask.
    first = max(0, past - window + 1) if window else 0
    for stop in range(end, first, -tile):
        start = max(first, stop - tile)
        key_positions = torch.arange(start, stop, device=q.device)
        slots = (
            sequence.blocks[key_positions // block_size] * block_size + key_positions % block_size
        )
        k, v = (part.transpose(0, 1).unsqueeze(1) for part in gather(layer, keys, values, slots))
        mask = None
        if stop > sequence.first_end or (window and start < end - window):
            masked = key_positions >= sequence.ends
            if window:
                masked |= key_positions <= query_positions - window
            mask = masked.to(q.dtype).mul_(_MASKED_SCORE)
        part, lse = attend_with_lse(layer, q, k, v, mask)
        total_lse = torch.logaddexp(total_lse, lse)
        out.lerp_(part.float(), (lse - total_lse).exp_())
    return out[..., : layer.latent_size].permute(2, 0, 1, 3).reshape(count, -1).to(q.dtype)


def gather(layer: LayerSpec, keys: Tensor, values: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """A latent layer's whole keys stand for its values, as fused kernels want equal sizes."""
    k = keys.flatten(0, 1).index_select(0, slots)
    return k, k if layer.latent_size else values.flatten(0, 1).index_select(0, slots)


def attend_with_lse(
    layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp (LSE) of the scores. Axis 1 of `k` and `v` may be 1."""
    return (_fused if _has_fused_kernel(layer, q) else _unfused)(layer, q, k, v, mask)


def _has_fused_kernel(layer: LayerSpec, q: Tensor) -> bool:
    return q.is_cpu and layer.softcap is None


def _fused(
    layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The kernel behind `scaled_dot_product_attention`, which also returns the LSE."""
    rows = q.flatten(1, 2).unsqueeze(1) if mask is None else q
    k, v = (part.expand(-1, rows.shape[1], -1, -1) for part in (k, v))
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        rows, k, v, attn_mask=mask, scale=layer.scale
    )
    return out.reshape(q.shape), lse.reshape(*q.shape[:-1], 1)


def _unfused(
    layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    scores = (q @ k.mT).float().mul_(layer.scale)
    if layer.softcap is not None:
        scores.div_(layer.softcap).tanh_().mul_(layer.softcap)
    if mask is not None:
        scores += mask
    lse = scores.logsumexp(-1, keepdim=True)
    return scores.sub_(lse).exp_().to(v.dtype) @ v, lse
