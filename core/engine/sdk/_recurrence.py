"""The recurrent layers in plain torch, and the slots that hold their state."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.contract import Batch, Bucket, ConvSpec, RecurrenceSpec
from engine.sdk._batches import padded
from engine.sdk._device import TorchDevice
from engine.sdk._scan import CHUNK, chunk_masks, scan_chunks, scan_token

# Bounds the copy of states that one group makes. A state takes megabytes.
_MAX_GROUP_SEQUENCES = 32


class _Group(NamedTuple):
    """G sequences, each padded to Q new tokens. Indices are int32."""

    tokens: Tensor
    """[G, Q]. Padding repeats a sequence's last token."""
    valid: Tensor
    """[G, Q], float32: 0 for padding."""
    query_lens: Tensor
    """[G]: the number of new tokens."""
    read: Tensor
    write: Tensor
    from_zeros: Tensor | None
    """[G]: true where the state begins as zeros. None if it does nowhere."""
    masks: Tensor | None
    """For `scan_chunks`. None if Q is 1."""


class _Meta(NamedTuple):
    groups: list[_Group]
    rows: Tensor
    """[T]: where each token's result lies among the groups' results, end to end."""


class TorchRecurrence:
    """`engine.contract.Recur` for `TorchWorker`, shaped like an `AttentionBackend`. Since 1.1.

    A plugin overrides the layers that it has a kernel for. What `plan` returns is private, so it
    also overrides `plan`, to return its own data together with this class's, and hands that part
    to the layers that it keeps. With a bucket, shapes depend on it alone, nothing is read on the
    host, no value has 64 bits, and each layer's slots are written once.
    """

    def __init__(self, device: TorchDevice) -> None:
        self.device = device

    def slot_bytes(self, spec: ConvSpec | RecurrenceSpec) -> int:
        """The size of one slot of that layer."""
        shape, dtype = self.slot_layout(spec)
        return torch.Size(shape).numel() * dtype.itemsize

    def slot_layout(self, spec: ConvSpec | RecurrenceSpec) -> tuple[tuple[int, ...], torch.dtype]:
        """A slot's shape and precision. A convolution keeps its inputs as they came."""
        if isinstance(spec, ConvSpec):
            return (spec.kernel_size - 1, spec.channels), self.device.dtype
        heads_per_key = spec.heads // spec.key_heads
        return (spec.key_heads, heads_per_key, spec.key_size, spec.value_size), torch.float32

    def allocate(self, spec: ConvSpec | RecurrenceSpec, num_slots: int) -> Tensor:
        """The slots of one layer."""
        shape, dtype = self.slot_layout(spec)
        # Left unwritten, so that the host commits a page only once a slot is used.
        return torch.empty(num_slots, *shape, dtype=dtype, device=self.device.torch_device)

    def plan(self, batch: Batch, bucket: Bucket | None) -> _Meta:
        """As `AttentionBackend.plan`. Padding, and a batch without slots, use slot 0."""
        sets = [np.arange(len(batch.past_lens))] if bucket else _similar_sequences(batch)
        groups, first_rows, taken = [], np.zeros_like(batch.past_lens), 0
        for members in sets:
            count = bucket.sequences if bucket else len(members)
            longest = bucket.query_len if bucket else int(batch.query_lens[members].max())
            width = longest if longest < CHUNK else -(-longest // CHUNK) * CHUNK
            groups.append(self.__group(batch, members, count, width, static=bucket is not None))
            first_rows[members] = taken + np.arange(len(members)) * width
            taken += count * width
        rows = np.repeat(first_rows - batch.query_start[:-1], batch.query_lens)
        rows += np.arange(len(rows), dtype=np.int32)
        return _Meta(groups, self.device.upload(padded(rows, bucket.tokens) if bucket else rows))

    def causal_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, slots: Tensor, meta: _Meta
    ) -> Tensor:
        """As `Recur.causal_conv`, on what `allocate` and `plan` gave."""
        taps, kept = weight.float().transpose(0, 1).contiguous(), weight.shape[1] - 1
        results = []
        for group in meta.groups:
            count, width = group.tokens.shape
            inputs = torch.cat([_read(slots, group), _take(x, group.tokens)], dim=1)
            y = inputs[:, :width] * taps[0]
            for tap in range(1, kept + 1):
                y += inputs[:, tap : tap + width] * taps[tap]
            results.append((y if bias is None else y + bias).to(x.dtype))
            last = _range(count, x) * (kept + width) + group.query_lens
            rows = last.unsqueeze(1) + _range(kept, x)
            slots.index_put_((group.write,), _take(inputs.flatten(0, 1), rows))
        return _in_order(results, meta)

    def gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        slots: Tensor,
        meta: _Meta,
    ) -> Tensor:
        """As `Recur.gated_delta_rule`."""
        return _scan(q, k, v, log_decay, beta, slots, meta, delta_rule=True)

    def selective_scan(
        self, q: Tensor, k: Tensor, v: Tensor, dt: Tensor, a: Tensor, slots: Tensor, meta: _Meta
    ) -> Tensor:
        """As `Recur.selective_scan`."""
        return _scan(q, k, v, dt * a, dt, slots, meta, delta_rule=False)

    def __group(
        self, batch: Batch, members: NDArray[np.intp], count: int, width: int, *, static: bool
    ) -> _Group:
        def of_members(values: NDArray[np.int32] | None, fill: int = 0) -> NDArray[np.int32]:
            if values is None:
                return np.zeros(count, np.int32)
            return padded(values[members], count, fill=fill)

        upload, new = self.device.upload, np.arange(width, dtype=np.int32)
        starts, query_lens = of_members(batch.query_start), of_members(batch.query_lens, fill=1)
        from_zeros = of_members(batch.past_lens) == 0
        return _Group(
            tokens=upload(starts[:, None] + np.minimum(new, query_lens[:, None] - 1)),
            valid=upload((new < query_lens[:, None]).astype(np.float32)),
            query_lens=upload(query_lens),
            read=upload(of_members(batch.read_slots)),
            write=upload(of_members(batch.write_slots)),
            from_zeros=upload(from_zeros) if static or from_zeros.any() else None,
            masks=upload(chunk_masks(min(width, CHUNK))) if width > 1 else None,
        )


def _similar_sequences(batch: Batch) -> Iterator[NDArray[np.intp]]:
    """Sequences with as many chunks, or below one chunk with lengths within a factor of two."""
    overwrites_shared = np.zeros(len(batch.past_lens), bool)
    if batch.read_slots is not None:
        readers = np.bincount(batch.read_slots)[batch.read_slots]
        overwrites_shared = (readers > 1) & (batch.read_slots == batch.write_slots)
    by_shape = defaultdict(list)
    for index, length in enumerate(batch.query_lens.tolist()):
        # One that overwrites a slot which others read comes after them.
        shape = -(-length // CHUNK), (min(length, CHUNK) - 1).bit_length()
        by_shape[bool(overwrites_shared[index]), shape].append(index)
    for _, members in sorted(by_shape.items()):
        for start in range(0, len(members), _MAX_GROUP_SEQUENCES):
            yield np.array(members[start : start + _MAX_GROUP_SEQUENCES])


def _scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    rate: Tensor,
    slots: Tensor,
    meta: _Meta,
    *,
    delta_rule: bool,
) -> Tensor:
    key_heads, results = q.shape[1], []

    def by_head(x: Tensor, tokens: Tensor) -> Tensor:
        """`[T, heads, size]` to `[chunks, G, key_heads, heads that share one, tokens, size]`."""
        return in_chunks(_take(x, tokens).float().view(*tokens.shape, key_heads, -1, x.shape[2]))

    def in_chunks(x: Tensor) -> Tensor:
        count, width, *rest = x.shape
        return x.view(count, -1, min(width, CHUNK), *rest).permute(1, 0, 3, 4, 2, 5).contiguous()

    for group in meta.groups:
        state, (count, width) = _read(slots, group), group.tokens.shape
        vectors = [by_head(x, group.tokens) for x in (q, k, v)]
        gates = [by_head(x.unsqueeze(2), group.tokens) for x in (log_decay, rate)]
        if group.masks is None:
            out = scan_token(state, *(x[0] for x in vectors + gates), delta_rule=delta_rule)
        else:
            valid = in_chunks(group.valid.view(count, width, 1, 1, 1))
            inputs = *vectors, *(x * valid for x in gates)
            out = scan_chunks(state, *inputs, masks=group.masks, delta_rule=delta_rule)
            out = out.permute(1, 0, 4, 2, 3, 5)
        slots.index_put_((group.write,), state)
        results.append(out.to(v.dtype).reshape(count, width, *v.shape[1:]))
    return _in_order(results, meta)


def _read(slots: Tensor, group: _Group) -> Tensor:
    """A copy of the group's states."""
    state = slots.index_select(0, group.read)
    if group.from_zeros is None:
        return state
    # A factor of 0 would not keep a stale NaN out.
    return torch.where(
        group.from_zeros.view(-1, *[1] * (state.dim() - 1)), state.new_zeros(1), state
    )


def _take(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows.flatten()).view(*rows.shape, *x.shape[1:])


def _range(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, dtype=torch.int32, device=like.device)


def _in_order(results: list[Tensor], meta: _Meta) -> Tensor:
    """From `[G, Q, ...]` for each group to `[T, ...]`."""
    return torch.cat([result.flatten(0, 1) for result in results]).index_select(0, meta.rows)
