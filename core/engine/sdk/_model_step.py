"""A model bound to its KV cache and its slots: the function that `TorchWorker` has compiled."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from engine.contract import CachePlan, Feature, ModelInputs, ModelOutputs, ModelSpec
from engine.sdk._recurrence import TorchRecurrence

Model = Callable[[ModelInputs[Tensor]], ModelOutputs[Tensor]]


class MoreInputs(NamedTuple):
    """What a step of some models takes beyond the arguments of 1.0."""

    rope_positions: Tensor | None
    group_metas: tuple[Any, ...]
    """For the cache groups from 1 on."""
    recurrence_meta: Any


def group_count(spec: ModelSpec) -> int:
    return 1 + max((layer.cache_group for layer in spec.layers), default=0)


def takes_more_inputs(spec: ModelSpec) -> bool:
    return group_count(spec) > 1 or bool(spec.states) or Feature.ROPE_POSITIONS in spec.requires


def with_cache(
    model: Model, spec: ModelSpec, attention: Any, recurrence: TorchRecurrence, plan: CachePlan
) -> Callable[..., Tensor]:
    """`attention` is an `AttentionBackend`, with `SupportsSinks` if a layer has them."""
    layers, blocks = spec.layers, (plan.num_blocks, *plan.group_blocks)
    caches = [attention.allocate(layer, blocks[layer.cache_group]) for layer in layers]
    slots = [recurrence.allocate(state, plan.num_slots) for state in spec.states]

    def full_step(
        token_ids: Tensor, positions: Tensor, logit_rows: Tensor, more: MoreInputs, meta: Any
    ) -> Tensor:
        metas = (meta, *more.group_metas)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Any:
            own = layers[layer]
            return attention.attend(own, q, k, v, caches[layer], metas[own.cache_group])

        def attend_with_sinks(layer: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Any:
            own = layers[layer]
            return attention.attend_with_sinks(
                own, q, k, v, sinks, caches[layer], metas[own.cache_group]
            )

        inputs = ModelInputs(
            token_ids=token_ids,
            positions=positions,
            logit_rows=logit_rows,
            attend=attend,
            attend_with_sinks=attend_with_sinks,
            rope_positions=positions if more.rope_positions is None else more.rope_positions,
            recur=_Recur(recurrence, slots, more.recurrence_meta) if slots else None,
        )
        return model(inputs).logits

    def step(token_ids: Tensor, positions: Tensor, logit_rows: Tensor, meta: Any) -> Tensor:
        return full_step(token_ids, positions, logit_rows, MoreInputs(None, (), None), meta)

    return full_step if takes_more_inputs(spec) else step


class _Recur:
    def __init__(self, recurrence: TorchRecurrence, slots: Sequence[Tensor], meta: Any) -> None:
        self._recurrence, self._slots, self._meta = recurrence, slots, meta

    def causal_conv(self, state: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._recurrence.causal_conv(x, weight, bias, self._slots[state], self._meta)

    def gated_delta_rule(
        self, state: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        slots = self._slots[state]
        return self._recurrence.gated_delta_rule(q, k, v, log_decay, beta, slots, self._meta)

    def selective_scan(
        self, state: int, q: Tensor, k: Tensor, v: Tensor, dt: Tensor, a: Tensor
    ) -> Tensor:
        return self._recurrence.selective_scan(q, k, v, dt, a, self._slots[state], self._meta)
