"""Attention over one long context, a tile of keys at a time, joined by an online softmax."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.contract import LayerSpec

_TILE = 2048
# Without a fused kernel a tile's scores are in memory, for all heads.
_MOST_SCORES = 1 << 24
# Finite, also in float16: a query may see nothing of a tile, and infinity would make that NaN.
_HIDDEN = -60000.0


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
    unfused_tile = max(64, min(_TILE, _MOST_SCORES // (count * layer.heads)))
    tile = _TILE if _has_kernel(layer, q) else unfused_tile
    # [kv_heads, heads that share one, T, head_size]
    q = q.unflatten(1, (layer.kv_heads, -1)).permute(1, 2, 0, 3).contiguous()
    queries = torch.arange(past, end, device=q.device).unsqueeze(1)
    out = torch.zeros_like(q, dtype=torch.float32)
    log_total = torch.full_like(out[..., :1], -torch.inf)
    if sinks is not None:
        log_total[:] = sinks.view(layer.kv_heads, -1, 1, 1)
    # From the end, so that few tiles reach the new tokens and need a mask.
    first = max(0, past - window + 1) if window else 0
    for stop in range(end, first, -tile):
        start = max(first, stop - tile)
        seen = torch.arange(start, stop, device=q.device)
        slots = sequence.blocks[seen // block_size] * block_size + seen % block_size
        k, v = (part.transpose(0, 1).unsqueeze(1) for part in gather(layer, keys, values, slots))
        mask = None
        if stop > sequence.first_end or (window and start < end - window):
            hidden = seen >= sequence.ends
            if window:
                hidden |= seen <= queries - window
            mask = hidden.to(q.dtype).mul_(_HIDDEN)
        part, log_sum = attend_with_log_sum(layer, q, k, v, mask)
        log_total = torch.logaddexp(log_total, log_sum)
        out.lerp_(part.float(), (log_sum - log_total).exp_())
    return out[..., : layer.latent_size].permute(2, 0, 1, 3).reshape(count, -1).to(q.dtype)


def gather(layer: LayerSpec, keys: Tensor, values: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """A latent layer's whole keys stand for its values, as fused kernels want equal sizes."""
    k = keys.flatten(0, 1).index_select(0, slots)
    return k, k if layer.latent_size else values.flatten(0, 1).index_select(0, slots)


def attend_with_log_sum(
    layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The result, and the log of the softmax's denominator. Axis 1 of `k` and `v` may be 1."""
    return (_fused if _has_kernel(layer, q) else _plain)(layer, q, k, v, mask)


def _has_kernel(layer: LayerSpec, q: Tensor) -> bool:
    return q.is_cpu and layer.softcap is None


def _fused(
    layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The kernel behind `scaled_dot_product_attention`, which alone returns the log of the sum."""
    rows = q.flatten(1, 2).unsqueeze(1) if mask is None else q
    k, v = (part.expand(-1, rows.shape[1], -1, -1) for part in (k, v))
    out, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        rows, k, v, attn_mask=mask, scale=layer.scale
    )
    return out.reshape(q.shape), log_sum.reshape(*q.shape[:-1], 1)


def _plain(
    layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    scores = (q @ k.mT).float().mul_(layer.scale)
    if layer.softcap is not None:
        scores.div_(layer.softcap).tanh_().mul_(layer.softcap)
    if mask is not None:
        scores += mask
    log_sum = scores.logsumexp(-1, keepdim=True)
    return scores.sub_(log_sum).exp_().to(v.dtype) @ v, log_sum
