"""Cases for experts, newer kinds of attention and recurrent layers, at the sizes of real models."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from engine.contract import ConvSpec, Feature, LayerSpec, RecurrenceSpec
from engine_conformance._running._cases._synthetic import (
    INPUT_VOCAB,
    NAN_TOKEN,
    PAD_TOKEN,
    Case,
    Compute,
    Loader,
    attention_case,
)
from engine_conformance._running._reference import Array, rounded
from engine_conformance._shapes import Shapes

ROPE_OFFSET = 1 << 16
ROUTED = Feature.ROUTED_EXPERTS, Feature.PRIMITIVES


def routing_weights(load: Loader, experts: int, top_k: int, unused: tuple[int, ...] = ()) -> Any:
    """A table in which some tokens have fewer than `top_k` experts, and a few have none."""
    weights = np.zeros((INPUT_VOCAB, experts))
    candidates = np.setdiff1d(np.arange(experts), unused)
    for token, row in enumerate(weights):
        count = token // 4 % top_k if token % 4 == 3 else top_k
        # They do not sum to 1: DeepSeek scales them by 2.5.
        shares = load.random.uniform(0.5, 4, count) / top_k
        row[load.random.choice(candidates, count, replace=False)] = shares
    weights[NAN_TOKEN] = np.nan
    return load.constant(weights)


def _gated_experts(experts: int, top_k: int) -> Case:
    def build(load: Loader) -> Compute:
        ops, table, weights = load.ops, load.table(64), routing_weights(load, experts, top_k)
        gate_up, down = (
            load.place(
                "expert_matrices", load.normal(experts, 64, n, deviation=n**-0.5), role="experts"
            )
            for n in (64, 32)
        )

        def compute(ids: Any, positions: Any, attend: Any) -> Any:
            x = ops.take_rows(table, ids)
            rows, routing = ops.dispatch(x, ops.to_float32(ops.take_rows(weights, ids)), top_k)
            inner = ops.gated_activation(ops.expert_linear(rows, routing, gate_up, None), "silu")
            return ops.add(ops.combine(ops.expert_linear(inner, routing, down, None), routing), x)

        return compute

    return Case(f"{top_k} of {experts} experts", 64, build, requires=ROUTED)


def _overflowing_experts(load: Loader) -> Compute:
    """With biases and primitives between the products, as in gpt-oss."""
    unused, bias = (0, 3, 6), load.normal(7, 64, deviation=0.5)
    bias[list(unused)] = 30000
    ops, table, weights = load.ops, load.table(64), routing_weights(load, 7, 3, unused)
    up, down = (
        load.place("expert_matrices", load.normal(7, 64, n, deviation=1 / 20), role="experts")
        for n in (64, 32)
    )
    up_bias, down_bias = load.constant(bias), load.constant(load.normal(7, 64))

    def compute(ids: Any, positions: Any, attend: Any) -> Any:
        shares = ops.to_float32(ops.take_rows(weights, ids))
        rows, routing = ops.dispatch(ops.take_rows(table, ids), shares, 3)
        both = ops.expert_linear(rows, routing, up, up_bias)
        clamped = ops.binary(ops.narrow(both, 32, 32), 0.5, "minimum")
        inner = ops.binary(ops.unary(ops.narrow(both, 0, 32), "exp"), clamped, "multiply")
        return ops.combine(ops.expert_linear(inner, routing, down, down_bias), routing)

    return compute


def _latent(heads: int, latent: int, rotary: int) -> Case:
    """DeepSeek's attention, with the keys' and the values' projections absorbed."""
    size, small = latent + rotary, 32
    layer = LayerSpec(
        heads=heads, kv_heads=1, head_size=size, scale=2 * size**-0.5, latent_size=latent
    )

    def build(load: Loader) -> Compute:
        ops, queries, values = (
            load.ops,
            load.table(heads * (small + rotary)),
            load.normal(INPUT_VOCAB, size),
        )
        values[PAD_TOKEN], values[NAN_TOKEN] = 30, np.nan
        keys = load.constant(values)
        up = load.place("head_matrices", load.normal(heads, latent, small, deviation=small**-0.5))
        down = load.place(
            "head_matrices", load.normal(heads, small, latent, deviation=latent**-0.5)
        )

        def compute(ids: Any, positions: Any, attend: Any) -> Any:
            q = ops.reshape(ops.take_rows(queries, ids), (heads, small + rotary))
            absorbed = ops.head_linear(ops.narrow(q, 0, small), up)
            q = ops.concat([absorbed, ops.narrow(q, small, rotary)])
            k = ops.reshape(ops.take_rows(keys, ids), (1, size))
            out = ops.reshape(attend(q, k, ops.narrow(k, 0, latent)), (heads, latent))
            return ops.reshape(ops.head_linear(out, down), (heads * small,))

        return compute

    name = f"{heads} heads on a latent of {latent} + {rotary}"
    return Case(name, heads * small, build, layer, (Feature.LATENT_ATTENTION, Feature.PRIMITIVES))


def in_group(case: Case, group: int) -> Case:
    assert case.layer is not None
    layer = replace(case.layer, cache_group=group)
    return case._replace(layer=layer, requires=(*case.requires, Feature.CACHE_GROUPS))


def positions_case(shapes: Shapes, count: int, of_rope: bool = False) -> Case:
    """A row for each of so many positions."""
    width = shapes.width(16)

    def build(load: Loader) -> Compute:
        ops, table = load.ops, load.constant(load.normal(count, width))
        return lambda ids, positions, attend: ops.take_rows(table, positions)

    if of_rope:
        return Case("rope_positions", width, build, requires=(Feature.ROPE_POSITIONS,))
    return Case("positions", width, build)


def _inputs(load: Loader, values: Array, last: int) -> Any:
    """A table whose `last` columns are huge for `PAD_TOKEN`, and NaN for `NAN_TOKEN`."""
    values[PAD_TOKEN, -last:], values[NAN_TOKEN, -last:] = 1000, np.nan
    return load.constant(_exact_in_bfloat16(values))


def _exact_in_bfloat16(values: Array) -> Array:
    """A state sums hundreds of inputs, whose rounding would add up to more than the tolerance."""
    return rounded(values, "bfloat16")


def _conv(channels: int, kernel_size: int, biased: bool) -> Case:
    def build(load: Loader) -> Compute:
        ops, table = load.ops, _inputs(load, load.normal(INPUT_VOCAB, channels), channels)
        weight = load.constant(load.normal(channels, kernel_size, deviation=0.7))
        bias = load.constant(load.normal(channels)) if biased else None
        return lambda ids, positions, conv: conv(ops.take_rows(table, ids), weight, bias)

    name = f"{channels} channels, {kernel_size} taps, {'a' if biased else 'no'} bias"
    state = ConvSpec(channels=channels, kernel_size=kernel_size)
    return Case(name, channels, build, requires=(Feature.CAUSAL_CONV,), state=state)


def _recurrence(name: str, spec: RecurrenceSpec) -> Case:
    """The four heads forget slowly, now and then all at once, at a usual rate, and fast."""
    keys, width = spec.key_heads * spec.key_size, spec.heads * spec.value_size

    def build(load: Loader) -> Compute:
        qk = load.normal(INPUT_VOCAB, 2, spec.key_heads, spec.key_size)
        # Keys that resemble each other are the hard case for a chunked delta rule.
        qk[:, 1, 0] += 2 * load.normal(spec.key_size)
        qk *= np.reshape([3, 1], (2, 1, 1)) / np.linalg.norm(qk, axis=-1, keepdims=True)
        values = np.hstack([qk.reshape(INPUT_VOCAB, -1), load.normal(INPUT_VOCAB, width)])
        ops, table = load.ops, _inputs(load, values, width)
        rates = load.random.uniform(0, 1, (INPUT_VOCAB, 4))
        sudden = np.arange(INPUT_VOCAB) % 10 == 5
        if spec.kind == "gated_delta_rule":
            rates[2::8], rates[3::8] = 0, 1
            decay = load.random.uniform(0.5, 1.5, (INPUT_VOCAB, 4)) * [0.001, 0.02, 0.3, 6]
            decay[sudden, 1] = 30
            log_decay, beta = (load.constant(_exact_in_bfloat16(x)) for x in (-decay, rates))

            def gates(ids: Any) -> list[Any]:
                return [ops.to_float32(ops.take_rows(of, ids)) for of in (log_decay, beta)]
        else:
            rates[2::8], rates[sudden, 1] = 0.001, 8
            dt = load.constant(_exact_in_bfloat16(rates * [0.5, 1, 1, 1]))
            a = load.place("float32_constant", -np.array([0.004, 3, 0.3, 16]))

            def gates(ids: Any) -> list[Any]:
                return [ops.to_float32(ops.take_rows(dt, ids)), a]

        def compute(ids: Any, positions: Any, recur: Any) -> Any:
            x = ops.take_rows(table, ids)
            q, k = ops.split_heads(ops.narrow(x, 0, 2 * keys), [spec.key_heads] * 2, spec.key_size)
            v = ops.reshape(ops.narrow(x, 2 * keys, width), (spec.heads, spec.value_size))
            return ops.reshape(recur(q, k, v, *gates(ids)), (width,))

        return compute

    return Case(name, width, build, requires=(Feature(spec.kind), Feature.PRIMITIVES), state=spec)


def _recurrences(
    kind: Literal["gated_delta_rule", "selective_scan"], usual: int, other: tuple[int, int]
) -> tuple[Case, ...]:
    """With the usual size of values, a second layer like it, and other sizes of keys and values."""
    spec = RecurrenceSpec(kind=kind, heads=4, key_heads=2, key_size=128, value_size=usual)
    return (
        _recurrence(f"{kind} of 128 by {usual}", spec),
        _recurrence(f"a second {kind} like the first", spec),
        _recurrence(
            f"{kind} of {other[0]} by {other[1]}",
            replace(spec, key_heads=1, key_size=other[0], value_size=other[1]),
        ),
    )


EXPERTS = (
    Case("experts beside unused ones that overflow", 64, _overflowing_experts, requires=ROUTED),
    _gated_experts(4, 1),
    _gated_experts(512, 10),
)
LATENT = _latent(3, 512, 64), _latent(20, 32, 16)
DELTA_RULES = _recurrences("gated_delta_rule", 128, (32, 48))
SCANS = _recurrences("selective_scan", 64, (16, 80))


def sinks(shapes: Shapes) -> list[Case]:
    """First gpt-oss's heads, and last those that the platform is known to take."""
    layer = shapes.layer(6, 2, 64, sinks=True)
    return [
        attention_case("sinks", layer),
        attention_case("sinks and a window", replace(layer, window=21)),
        attention_case("sinks and capped scores", replace(layer, window=7, softcap=1.5)),
        attention_case("a layer without sinks", replace(layer, window=7, sinks=False)),
        attention_case("sinks on other heads", shapes.layer(2, 2, sinks=True)),
    ]


def rope_positions(shapes: Shapes) -> list[Case]:
    return [
        positions_case(shapes, ROPE_OFFSET + 8192, of_rope=True),
        positions_case(shapes, ROPE_OFFSET + 8192),
        attention_case("attention beside them", shapes.layer(2, 1)),
    ]


def convs(shapes: Shapes) -> list[Case]:
    narrow, wide = shapes.width(80), shapes.width(200)
    return [_conv(narrow, 4, True), _conv(narrow, 4, False), _conv(wide, 3, False)]


def one_of_each(shapes: Shapes) -> list[Case]:
    """A layer of each kind."""
    return [of[0] for of in (EXPERTS, LATENT, sinks(shapes), convs(shapes), DELTA_RULES, SCANS)]
