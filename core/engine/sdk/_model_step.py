"""One step of a model over its KV cache and its slots, for any type of tensor."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from engine.contract import (
    SCRATCH_BLOCK,
    AttentionBackend,
    Batch,
    Bucket,
    ConvSpec,
    Feature,
    ModelInputs,
    ModelOutputs,
    ModelSpec,
    RecurrenceSpec,
)
from engine.sdk._batches import padded, token_lora_slots

Model = Callable[[ModelInputs[Any]], ModelOutputs[Any]]


class Recurrence(Protocol):
    """Shaped like `TorchRecurrence`, of whose layers it has those that its platform declares."""

    def slot_bytes(self, spec: ConvSpec | RecurrenceSpec) -> int: ...

    def allocate(self, spec: ConvSpec | RecurrenceSpec, num_slots: int) -> Any: ...

    def plan(self, batch: Batch, bucket: Bucket | None) -> Any: ...


class ExtraInputs(NamedTuple):
    """What a step of some models takes beyond the arguments of 1.0."""

    rope_positions: Any | None
    group_metas: tuple[Any, ...]
    """For the cache groups from 1 on."""
    recurrence_meta: Any
    input_embeddings: Any | None = None
    lora_slots: Any | None = None


def group_count(spec: ModelSpec) -> int:
    return 1 + max((layer.cache_group for layer in spec.layers), default=0)


def takes_extra_inputs(spec: ModelSpec) -> bool:
    return (
        group_count(spec) > 1
        or Feature.ROPE_POSITIONS in spec.requires
        or bool(spec.states or spec.input_size or spec.lora)
    )


def inputs_after_token_ids(
    spec: ModelSpec,
    attention: AttentionBackend[Any, Any, Any],
    recurrence: Recurrence,
    upload: Callable[[NDArray[np.int32]], Any],
    upload_embeddings: Callable[[Batch, int, int], Any],
    batch: Batch,
    bucket: Bucket | None,
) -> tuple[Any, ...]:
    """The other arguments of the function that `with_cache` returns, padded to the bucket.

    `upload_embeddings` takes the arguments of `token_embeddings`.
    """
    tokens = bucket.tokens if bucket else len(batch.token_ids)
    rows = bucket.logit_rows if bucket else len(batch.logit_rows)
    vectors = upload(padded(batch.positions, tokens)), upload(padded(batch.logit_rows, rows))
    if not takes_extra_inputs(spec):
        return *vectors, attention.plan(batch, bucket)
    groups = group_count(spec)
    if not batch.group_tables:
        scratch = np.full_like(batch.block_tables, SCRATCH_BLOCK)
        batch = replace(batch, group_tables=(scratch,) * (groups - 1))
    meta, *others = (attention.plan(batch.for_group(n), bucket) for n in range(groups))
    rope_positions = None
    if Feature.ROPE_POSITIONS in spec.requires:
        given = batch.positions if batch.rope_positions is None else batch.rope_positions
        rope_positions = upload(padded(given, tokens))
    extra = ExtraInputs(
        rope_positions,
        tuple(others),
        recurrence.plan(batch, bucket) if spec.states else None,
        upload_embeddings(batch, tokens, spec.input_size) if spec.input_size else None,
        upload(token_lora_slots(batch, tokens)) if spec.lora else None,
    )
    return *vectors, extra, meta


def with_cache(
    model: Model, spec: ModelSpec, attention: Any, recurrence: Recurrence, caches: Sequence[Any]
) -> Callable[..., Any]:
    """`attention` is an `AttentionBackend`, with `SupportsSinks` if a layer has them.

    `caches` are those of the attention layers, and then the slots of the recurrent ones.
    """
    layers, slots = spec.layers, caches[len(spec.layers) :]

    def full_step(
        token_ids: Any, positions: Any, logit_rows: Any, extra: ExtraInputs, meta: Any
    ) -> Any:
        metas = (meta, *extra.group_metas)

        def attend(layer: int, q: Any, k: Any, v: Any) -> Any:
            layer_spec = layers[layer]
            return attention.attend(
                layer_spec, q, k, v, caches[layer], metas[layer_spec.cache_group]
            )

        def attend_with_sinks(layer: int, q: Any, k: Any, v: Any, sinks: Any) -> Any:
            layer_spec = layers[layer]
            return attention.attend_with_sinks(
                layer_spec, q, k, v, sinks, caches[layer], metas[layer_spec.cache_group]
            )

        inputs = ModelInputs(
            token_ids=token_ids,
            positions=positions,
            logit_rows=logit_rows,
            attend=attend,
            attend_with_sinks=attend_with_sinks,
            rope_positions=positions if extra.rope_positions is None else extra.rope_positions,
            recur=_Recur(recurrence, slots, extra.recurrence_meta) if slots else None,
            input_embeddings=extra.input_embeddings,
            lora_slots=extra.lora_slots,
        )
        return model(inputs).logits

    def step(token_ids: Any, positions: Any, logit_rows: Any, meta: Any) -> Any:
        return full_step(token_ids, positions, logit_rows, ExtraInputs(None, (), None), meta)

    return full_step if takes_extra_inputs(spec) else step


class _Recur:
    def __init__(self, recurrence: Any, slots: Sequence[Any], meta: Any) -> None:
        self._recurrence, self._slots, self._meta = recurrence, slots, meta

    def causal_conv(self, state: int, x: Any, weight: Any, bias: Any | None) -> Any:
        return self._recurrence.causal_conv(x, weight, bias, self._slots[state], self._meta)

    def gated_delta_rule(
        self, state: int, q: Any, k: Any, v: Any, log_decay: Any, beta: Any
    ) -> Any:
        slots = self._slots[state]
        return self._recurrence.gated_delta_rule(q, k, v, log_decay, beta, slots, self._meta)

    def selective_scan(self, state: int, q: Any, k: Any, v: Any, dt: Any, a: Any) -> Any:
        return self._recurrence.selective_scan(q, k, v, dt, a, self._slots[state], self._meta)
