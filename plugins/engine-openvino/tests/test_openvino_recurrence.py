"""The recurrent layers against their formulas, over slots that start full of NaN."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from engine import sdk
from engine.contract import ConvSpec, EngineError, RecurrenceSpec, Weight
from engine_openvino import _recurrence
from engine_openvino._device import Device

SLOTS = 6
# For each sequence: its past tokens, its new ones, and the slots that it reads and writes.
STEPS = [
    [(0, 5, 1, 1), (0, 1, 2, 2), (0, 70, 3, 3)],
    [(5, 1, 1, 1), (1, 1, 2, 2), (70, 1, 3, 3)],
    [(6, 2, 1, 4), (6, 33, 1, 5), (2, 1, 2, 2)],  # Two go on from one snapshot.
    [(6, 3, 1, 1), (8, 1, 4, 4), (39, 1, 5, 5), (0, 2, 3, 3)],  # A used slot starts anew.
]
SPECS = [
    *(ConvSpec(channels=c, kernel_size=k) for c, k in [(200, 4), (64, 3), (7, 2)]),
    *(
        RecurrenceSpec(kind=kind, heads=heads, key_heads=key_heads, key_size=k, value_size=v)
        for kind in ("gated_delta_rule", "selective_scan")
        for heads, key_heads, k, v in [(4, 2, 128, 128), (3, 1, 128, 64), (2, 2, 12, 20)]
    ),
]


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def constant(ops, values):
    return ops.constant(Weight(name="", shape=values.shape, read=torch.from_numpy(values).clone))


def inputs(spec, tokens, rng):
    if isinstance(spec, ConvSpec):
        return (rng.standard_normal((tokens, spec.channels), np.float32),)
    q, k = rng.standard_normal((2, tokens, spec.key_heads, spec.key_size), np.float32)
    v = rng.standard_normal((tokens, spec.heads, spec.value_size), np.float32)
    first, second = rng.random((2, tokens, spec.heads), np.float32)
    k = k / np.linalg.norm(k, axis=-1, keepdims=True)
    return (q, k, v, first) if spec.kind == "selective_scan" else (q, k, v, -first, second)


def constants(spec):
    if isinstance(spec, ConvSpec):
        bias = random(spec.channels) if spec.kernel_size == 4 else None
        return random(spec.channels, spec.kernel_size), bias
    return (-abs(random(spec.heads)),) if spec.kind == "selective_scan" else ()


def one_token(spec, state, token):
    """The next state and the result. A state of None is that of a new sequence."""
    if isinstance(spec, ConvSpec):
        weight, bias = constants(spec)
        state = np.zeros(weight.shape) if state is None else state
        state = np.column_stack([state[:, 1:], *token])
        return state, (weight * state).sum(1) + (0 if bias is None else bias)
    q, k, v, *gates = token
    q, k = (x.repeat(spec.heads // spec.key_heads, 0) for x in (q, k))
    state = np.zeros((spec.heads, spec.key_size, spec.value_size)) if state is None else state
    if spec.kind == "selective_scan":
        state = state * np.exp(constants(spec)[0] * gates[0])[:, None, None]
        update = gates[0][:, None] * v
    else:
        state = state * np.exp(gates[0])[:, None, None]
        update = gates[1][:, None] * (v - np.einsum("hk,hkv->hv", k, state))
    state = state + k[:, :, None] * update[:, None, :]
    return state, np.einsum("hk,hkv->hv", q, state)


@pytest.mark.parametrize("spec", SPECS, ids=lambda s: "-".join(map(str, vars(s).values())))
def test_a_recurrent_layer_matches_its_formula(spec, configure, compiled):
    config, rng = configure("float16"), np.random.default_rng(0)
    table = _recurrence.allocate(spec, SLOTS)
    table.data[:SLOTS] = np.nan
    assert table.byte_size == (SLOTS + 1) * _recurrence.slot_bytes(spec)

    def graph(ops, values, table, slots):
        recur = _recurrence.PagedRecurrence(Device(config).core, [table], slots)
        nodes = (None if x is None else constant(ops, x) for x in constants(spec))
        return getattr(recur, getattr(spec, "kind", "causal_conv"))(0, *values, *nodes)

    step, states = None, {}
    for sequences in STEPS:
        past, new, read, write = np.array(sequences, np.int32).T.copy()
        batch = sdk.scratch_batch(new.tolist(), 32)
        batch = replace(batch, past_lens=past, read_slots=read, write_slots=write)
        values = inputs(spec, new.sum(), rng)
        arguments = values, table, _recurrence.plan(batch, SLOTS)
        step = step or compiled(config, graph, *arguments)
        tokens, expected = zip(*values, strict=True), []
        for past_len, count, read_slot, write_slot in sequences:
            state = states[read_slot] if past_len else None
            for _ in range(count):
                state, result = one_token(spec, state, next(tokens))
                expected.append(result)
            states[write_slot] = state
        np.testing.assert_allclose(step(*arguments), expected, atol=3e-5)


def test_an_unknown_operator_is_an_error(configure):
    recur = _recurrence.PagedRecurrence(Device(configure()).core, [], ())
    with pytest.raises(EngineError, match="incompatible PagedNothing operator"):
        recur._operator("PagedNothing", [])
