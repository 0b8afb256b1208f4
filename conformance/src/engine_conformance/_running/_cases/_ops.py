"""A case for each op, each shape of attention, and each feature of 1.0 that is an op."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, get_args

import numpy as np

from engine.contract import Activation, Feature
from engine_conformance._running._cases._synthetic import (
    INPUT_VOCAB,
    Case,
    Compute,
    Loader,
    attention_case,
)
from engine_conformance._running._reference import ReferenceOps
from engine_conformance._shapes import Shapes

_EPS = 0.25
"""Large, so that it shows if it is ignored."""


def _embedding(width: int, load: Loader) -> Compute:
    ops, matrix = load.ops, load.matrix(load.normal(INPUT_VOCAB, width))
    return lambda ids, positions, attend: ops.embedding(ids, matrix)


def _table(width: int, load: Loader) -> Compute:
    ops, table = load.ops, load.table(width)
    return lambda ids, positions, attend: ops.take_rows(table, ids)


def _linear(inputs: int, width: int, load: Loader) -> Compute:
    ops, table, bias = load.ops, load.table(inputs), load.constant(load.normal(width))
    matrix = load.matrix(load.normal(width, inputs, deviation=inputs**-0.5))
    return lambda ids, positions, attend: ops.linear(ops.take_rows(table, ids), matrix, bias)


def _rms_norm(width: int, load: Loader) -> Compute:
    ops, table, weight = load.ops, load.table(width), load.constant(load.normal(width))

    def compute(ids: Any, positions: Any, attend: Any) -> Any:
        x = ops.take_rows(table, ids)
        # x is used again, as no op may change its arguments.
        return ops.add(ops.rms_norm(x, weight, _EPS), x)

    return compute


def _add_rms_norm(width: int, load: Loader) -> Compute:
    ops, first, second = load.ops, load.table(width), load.table(width)
    weight = load.constant(load.normal(width))

    def compute(ids: Any, positions: Any, attend: Any) -> Any:
        x, residual = ops.take_rows(first, ids), ops.take_rows(second, ids)
        normal, total = ops.add_rms_norm(x, residual, weight, _EPS)
        return ops.add(ops.add(normal, ops.scale(total, -0.5)), ops.add(x, residual))

    return compute


def _layer_norm(width: int, load: Loader) -> Compute:
    ops, table = load.ops, load.constant(load.normal(INPUT_VOCAB, width) + 1)
    weight, bias = load.constant(load.normal(width)), load.constant(load.normal(width))
    return lambda ids, positions, attend: ops.layer_norm(
        ops.take_rows(table, ids), weight, bias, _EPS
    )


def _softcap(width: int, load: Loader) -> Compute:
    ops, table = load.ops, load.table(width, deviation=3)
    return lambda ids, positions, attend: ops.softcap(ops.take_rows(table, ids), 2.5)


def _activation(width: int, kind: Activation, gated: bool) -> Case:
    def build(load: Loader) -> Compute:
        ops, table = load.ops, load.table(width * (1 + gated), deviation=1.5)
        op = ops.gated_activation if gated else ops.activation
        return lambda ids, positions, attend: op(ops.take_rows(table, ids), kind)

    return Case(f"{'gated ' * gated}{kind}", width, build)


def on_heads(shapes: Shapes, name: str, rotated: int | None, heads: int = 2) -> Case:
    """Rope, or with None a norm of each head. Only attention turns heads back into columns."""
    layer, size = shapes.layer(heads, 1), shapes.head_size

    def build(load: Loader) -> Compute:
        ops, table = load.ops, load.table((heads + 2) * size)
        weight = load.constant(load.normal(size))
        angles = np.tile(load.normal(INPUT_VOCAB, (rotated or 2) // 2, deviation=3), 2)
        cos, sin = load.constant(np.cos(angles)), load.constant(np.sin(angles))

        def compute(ids: Any, positions: Any, attend: Any) -> Any:
            q, k, v = ops.split_heads(ops.take_rows(table, ids), (heads, 1, 1), size)
            if rotated is None:
                return attend(ops.rms_norm(q, weight, _EPS), ops.rms_norm(k, weight, _EPS), v)
            q, k = ops.rope(q, k, ops.take_rows(cos, ids), ops.take_rows(sin, ids))
            return attend(q, k, v)

        return compute

    return Case(name, heads * size, build, layer)


def experts(
    shapes: Shapes, count: int, top_k: int, renormalize: bool, kind: Activation, offset: int = 0
) -> Case:
    """`offset` is added to all of the router's logits."""
    width, inner = shapes.width(64), shapes.width(32)

    def build(load: Loader) -> Compute:
        ops, table = load.ops, load.table(width)
        # Far apart, so that rounding does not change which experts are chosen.
        ranks = np.arange(count)
        scores = np.where(ranks <= top_k, -ranks / 2, -top_k / 2 - 2) + offset
        router = load.constant(load.random.permuted(np.tile(scores, (INPUT_VOCAB, 1)), axis=1))
        gate_up = load.constant(load.normal(count, 2 * inner, width, deviation=width**-0.5))
        down = load.constant(load.normal(count, width, inner, deviation=2 * inner**-0.5))
        return lambda ids, positions, attend: ops.experts(
            ops.take_rows(table, ids),
            ops.take_rows(router, ids),
            gate_up,
            down,
            top_k,
            renormalize,
            kind,
        )

    name = f"{top_k} of {count} experts, {renormalize=}"
    return Case(name, width, build, requires=(Feature.EXPERTS,))


def _torch_code(width: int, load: Loader) -> Compute:
    ops, table = load.ops, load.table(width)
    if isinstance(ops, ReferenceOps):
        return lambda ids, positions, attend: np.sin(table[ids][:, ::-1]) + positions[:, None] % 2
    import torch

    def compute(ids: Any, positions: Any, attend: Any) -> Any:
        x = torch.nn.functional.embedding(ids, table)
        return torch.sin(x.flip(1)) + (positions[:, None] % 2).to(x.dtype)

    return compute


@cache
def cases_by_check(shapes: Shapes) -> dict[str, tuple[Case, ...]]:
    kinds: tuple[Activation, ...] = get_args(Activation)
    hidden, head, wide = shapes.hidden, shapes.head_size, shapes.width(256)

    def op(name: str, build: Callable[[int, Loader], Compute], width: int = hidden) -> Case:
        return Case(name, width, partial(build, width))

    def shape(name: str, *sizes: int, **more: Any) -> tuple[Case]:
        return (attention_case(name, shapes.layer(*sizes, **more)),)

    torch_code = op("torch code", _torch_code)._replace(requires=(Feature.TORCH_MODULES,))
    return {
        "worker.logits": (op("rows of a table", _table),),
        "ops.embedding": (op("embedding", _embedding, wide),),
        "ops.linear": (op("linear", partial(_linear, wide), shapes.width(64)),),
        "ops.rms-norm": (op("rms_norm", _rms_norm), on_heads(shapes, "rms_norm of heads", None)),
        "ops.add-rms-norm": (op("add_rms_norm", _add_rms_norm),),
        "ops.layer-norm": (op("layer_norm", _layer_norm),),
        "ops.rope": (
            on_heads(shapes, "rope", head),
            on_heads(shapes, "rope on half of a head", head // 2),
        ),
        "ops.activation": tuple(_activation(hidden, kind, gated=False) for kind in kinds),
        "ops.gated-activation": tuple(_activation(hidden, kind, gated=True) for kind in kinds),
        "ops.softcap": (op("softcap", _softcap),),
        "attention.causal": shape("plain attention", 2, 2),
        "attention.grouped-heads": shape("6 heads on 2 KV heads", 6, 2),
        **{f"attention.head-size-{n}": shape(f"head size {n}", 2, 1, n) for n in (32, 64, 80, 128)},
        "attention.scale": shape("scale 0.3", 2, 1, scale=0.3),
        "attention.window": shape("window 7", 2, 1, window=7),
        "attention.softcap": shape("softcap 1.5", 2, 1, softcap=1.5),
        "feature.experts": (
            experts(shapes, 5, 2, True, "silu"),
            experts(shapes, 5, 3, False, "gelu_tanh"),
        ),
        "feature.torch-modules": (torch_code,),
    }


def cases_of(shapes: Shapes, *checks: str) -> list[Case]:
    """The cases of these checks, or of all."""
    cases = cases_by_check(shapes)
    return [case for check in checks or cases for case in cases[check]]


SHARED_MODEL_CHECKS = frozenset(cases_by_check(Shapes()))
"""The checks whose cases share one model."""
