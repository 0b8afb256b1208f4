"""`engine.contract.Recur`, which records a graph, and the slots of state. See csrc/recurrent.h."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from engine.contract import ConvSpec, RecurrenceSpec, Weight
from engine_native import _kernels, _memory
from engine_native._graph import Parameter, Role, Value, record, require
from engine_native._primitives import RecordingPrimitives

StateSpec = ConvSpec | RecurrenceSpec


class RecordingRecur:
    def __init__(self, states: Sequence[StateSpec]) -> None:
        self._states = states

    def causal_conv(self, state: int, x: Value, weight: Parameter, bias: Parameter | None) -> Value:
        stored = weight.weight
        channels, kernel_size = stored.shape
        require(
            self._states[state] == ConvSpec(channels=channels, kernel_size=kernel_size)
            and (x.node.axis, x.width) == (_kernels.Axis.tokens, channels)
            and (bias is None or bias.weight.shape == (channels,)),
            "a convolution whose shapes do not match its layer",
        )
        taps = Weight(name=stored.name, shape=(kernel_size, channels), read=lambda: stored.read().T)
        return record("causal_conv", channels, x, Parameter(taps, Role.FLOATS), bias, state)

    def gated_delta_rule(
        self, state: int, q: Value, k: Value, v: Value, log_decay: Value, beta: Value
    ) -> Value:
        return self._recurrence("gated_delta_rule", state, q, k, v, log_decay, beta)

    def selective_scan(
        self, state: int, q: Value, k: Value, v: Value, dt: Value, a: Parameter
    ) -> Value:
        log_decay = RecordingPrimitives().binary(dt, a, "multiply")
        return self._recurrence("selective_scan", state, q, k, v, log_decay, dt)

    def _recurrence(
        self, kind: str, state: int, q: Value, k: Value, v: Value, log_decay: Value, rate: Value
    ) -> Value:
        spec = self._states[state]
        require(
            isinstance(spec, RecurrenceSpec)
            and (spec.kind, q.node.axis) == (kind, _kernels.Axis.tokens)
            and spec.heads % spec.key_heads == 0
            and q.row_shape == k.row_shape == (spec.key_heads, spec.key_size)
            and v.row_shape == (spec.heads, spec.value_size)
            and log_decay.width == rate.width == spec.heads,
            f"a {kind} whose shapes do not match its layer",
        )
        result = record("recurrence", v.width, q, k, v, log_decay, rate, state)
        return replace(result, head_size=v.head_size)


def kernel_state(spec: StateSpec) -> _kernels.ConvLayer | _kernels.RecurrenceLayer:
    if isinstance(spec, ConvSpec):
        return _kernels.ConvLayer(spec.channels, spec.kernel_size)
    sizes = spec.heads, spec.key_heads, spec.key_size, spec.value_size
    return _kernels.RecurrenceLayer(_kernels.Recurrence[spec.kind], *sizes)


def slot_bytes(spec: StateSpec) -> int:
    return 4 * kernel_state(spec).slot_floats


def allocate(spec: StateSpec, num_slots: int) -> NDArray[np.float32]:
    # A convolution of one tap keeps nothing, and a mapping cannot be empty.
    return _memory.zeros(max(4, num_slots * slot_bytes(spec))).view(np.float32)
