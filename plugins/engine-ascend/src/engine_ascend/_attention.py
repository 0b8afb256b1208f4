"""Paged attention through the fused operator, or in plain torch for layers that it cannot take."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine import sdk
from engine.contract import SCRATCH_BLOCK, AttentionBackend, Batch, Bucket, LayerSpec
from engine_ascend._capabilities import BLOCK_SIZE, unfused_reason
from engine_ascend._device import NpuDevice

logger = logging.getLogger("engine.ascend")

Cache = tuple[Tensor, Tensor]

_MASK_SIZE = 2048  # The operator wants this size, whatever the lengths.
_MAX_SEQUENCES = 4096


class Call(NamedTuple):
    """Consecutive sequences that one call of the operator attends for."""

    tokens: slice
    sequences: slice
    query_ends: list[int]
    """Cumulative."""
    context_lens: list[int]
    """Not cumulative, since the cache is paged."""


class FusedMeta(NamedTuple):
    slots: Tensor
    block_tables: Tensor
    calls: list[Call]


class Meta(NamedTuple):
    """Each part is None if no layer needs it."""

    fused: FusedMeta | None
    plain: Any


class NpuAttention(AttentionBackend[Tensor, Cache, Meta]):
    """A layer's cache is keys and values, each `[blocks, 128, kv_heads, head_size]`."""

    def __init__(self, device: NpuDevice) -> None:
        self._device = device
        self._config = config = device.config
        self._plain = sdk.ReferenceAttention(device)
        self._unfused = {
            layer: unfused_reason(layer, config.dtype, config.max_model_len)
            for layer in config.model.layers
        }
        self._num_blocks: dict[int, int] = {}
        """Of each cache group that the operator reads."""
        self._mask: Tensor | None = None

    def block_bytes(self, layer: LayerSpec) -> int:
        return self._plain.block_bytes(layer)

    def allocate(self, layer: LayerSpec, num_blocks: int) -> Cache:
        if self._mask is None:
            self._mask = self._device.upload(1 - np.tri(_MASK_SIZE, dtype=np.int8))
            self._log_plain_layers()
        if num_blocks == 1:
            # The worker measures its largest step on the scratch block alone. See `_calls`.
            longest = min(self._config.max_model_len, self._config.max_num_batched_tokens)
            num_blocks = _blocks(longest)
        if not self._unfused[layer]:
            self._num_blocks[layer.cache_group] = num_blocks
        keys, values = self._plain.allocate(layer, num_blocks)
        if not keys.is_cpu:
            # The operator is not documented to skip a NaN that lies past a sequence's end.
            keys.zero_()
            values.zero_()
        return keys, values

    def plan(self, batch: Batch, bucket: Bucket | None) -> Meta:
        reasons = self._unfused.values()
        return Meta(
            fused=None if all(reasons) else self._plan_fused(batch, bucket),
            plain=self._plain.plan(batch, bucket) if any(reasons) else None,
        )

    def attend(
        self, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, cache: Cache, meta: Meta
    ) -> Tensor:
        if self._unfused[layer]:
            return self._plain.attend(layer, q, k, v, cache, meta.plain)
        assert meta.fused is not None
        operators, (keys, values) = self._device.operators, cache
        operators.npu_scatter_pa_kv_cache(
            k.contiguous(), v.contiguous(), keys, values, meta.fused.slots, cache_mode="Norm"
        )
        parts: list[Tensor] = [
            operators.npu_fused_infer_attention_score(
                q[call.tokens].contiguous(),
                keys.flatten(2),
                values.flatten(2),
                atten_mask=self._mask,
                actual_seq_lengths=call.query_ends,
                actual_seq_lengths_kv=call.context_lens,
                block_table=meta.fused.block_tables[call.sequences],
                num_heads=layer.heads,
                scale=layer.scale,
                input_layout="TND",
                num_key_value_heads=layer.kv_heads,
                sparse_mode=3,  # Causal, with the last query on the last key.
                block_size=BLOCK_SIZE,
            )[0]
            for call in meta.fused.calls
        ]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).flatten(1)

    def attend_with_sinks(
        self,
        layer: LayerSpec,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        cache: Cache,
        meta: Meta,
    ) -> Tensor:
        return self._plain.attend_with_sinks(layer, q, k, v, sinks, cache, meta.plain)

    def _plan_fused(self, batch: Batch, bucket: Bucket | None) -> FusedMeta:
        query_lens, context_lens, tables = batch.query_lens, batch.context_lens, batch.block_tables
        if bucket is not None:
            # Buckets are for decoding, so each padded token is a sequence of length 1.
            query_lens = sdk.padded(query_lens, bucket.sequences, fill=1)
            context_lens = sdk.padded(context_lens, bucket.sequences, fill=1)
            width = _blocks(bucket.context_len)
            tables = sdk.padded(tables[:, :width], bucket.sequences, width, fill=SCRATCH_BLOCK)
        fewest_blocks = min(self._num_blocks.values(), default=2**31)
        return FusedMeta(
            slots=self._device.upload(sdk.token_slots(batch, BLOCK_SIZE, bucket)),
            block_tables=self._device.upload(tables),
            calls=list(_calls(query_lens, context_lens, fewest_blocks)),
        )

    def _log_plain_layers(self) -> None:
        layers = self._config.model.layers
        for reason, count in Counter(self._unfused[layer] for layer in layers).items():
            if reason and self._config.rank == 0:
                logger.warning(
                    "Attention runs in plain torch, which is slower, in %d of %d layers: "
                    "the fused operator is not documented to take %s.",
                    count,
                    len(layers),
                    reason,
                )


def _blocks(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def _calls(
    query_lens: NDArray[np.int32], context_lens: NDArray[np.int32], num_blocks: int
) -> Iterator[Call]:
    """Usually one. The operator wants the cache to have as many blocks as the sequences of a call
    add up to, which shared prefixes and padding can exceed."""
    token_starts = np.concatenate([[0], np.cumsum(query_lens)])
    block_ends = np.cumsum(-(-context_lens // BLOCK_SIZE))
    first = 0
    while first < len(query_lens):
        limit = num_blocks + int(block_ends[first - 1]) if first else num_blocks
        fitting = int(np.searchsorted(block_ends, limit, side="right")) - first
        end = first + min(max(fitting, 1), _MAX_SEQUENCES)
        yield Call(
            tokens=slice(int(token_starts[first]), int(token_starts[end])),
            sequences=slice(first, end),
            query_ends=np.cumsum(query_lens[first:end]).tolist(),
            context_lens=context_lens[first:end].tolist(),
        )
        first = end
