"""A part for each op, each shape of attention, and each feature of 1.0 that is an op."""

from dataclasses import replace
from typing import Any, get_args

import numpy as np

from engine.contract import Activation, Feature, LayerSpec
from engine_conformance._running._reference import ReferenceOps
from engine_conformance._running._subject import PLAIN_LAYER
from engine_conformance._running._synthetic import TOKENS, Compute, Loader, Part, attention_part

_WIDTH = 48
"""Not a power of two, which a kernel has to mask."""
_HEAD = PLAIN_LAYER.head_size
_EPS = 0.25
"""Large, so that it shows if it is ignored."""


def _layer(heads: int, kv_heads: int, head_size: int = _HEAD) -> LayerSpec:
    return LayerSpec(heads=heads, kv_heads=kv_heads, head_size=head_size, scale=head_size**-0.5)


def _embedding(load: Loader) -> Compute:
    ops, matrix = load.ops, load.matrix(load.normal(TOKENS, 256))
    return lambda ids, positions, attend: ops.embedding(ids, matrix)


def _linear(load: Loader) -> Compute:
    ops, table, bias = load.ops, load.table(256), load.constant(load.normal(64))
    matrix = load.matrix(load.normal(64, 256, deviation=1 / 16))
    return lambda ids, positions, attend: ops.linear(ops.take_rows(table, ids), matrix, bias)


def _rms_norm(load: Loader) -> Compute:
    ops, table, weight = load.ops, load.table(_WIDTH), load.constant(load.normal(_WIDTH))

    def compute(ids: Any, positions: Any, attend: Any) -> Any:
        x = ops.take_rows(table, ids)
        # x is used again, as no op may change its arguments.
        return ops.add(ops.rms_norm(x, weight, _EPS), x)

    return compute


def _add_rms_norm(load: Loader) -> Compute:
    ops, first, second = load.ops, load.table(_WIDTH), load.table(_WIDTH)
    weight = load.constant(load.normal(_WIDTH))

    def compute(ids: Any, positions: Any, attend: Any) -> Any:
        x, residual = ops.take_rows(first, ids), ops.take_rows(second, ids)
        normal, total = ops.add_rms_norm(x, residual, weight, _EPS)
        return ops.add(ops.add(normal, ops.scale(total, -0.5)), ops.add(x, residual))

    return compute


def _layer_norm(load: Loader) -> Compute:
    ops, table = load.ops, load.constant(load.normal(TOKENS, _WIDTH) + 1)
    weight, bias = load.constant(load.normal(_WIDTH)), load.constant(load.normal(_WIDTH))
    return lambda ids, positions, attend: ops.layer_norm(
        ops.take_rows(table, ids), weight, bias, _EPS
    )


def _softcap(load: Loader) -> Compute:
    ops, table = load.ops, load.table(_WIDTH, deviation=3)
    return lambda ids, positions, attend: ops.softcap(ops.take_rows(table, ids), 2.5)


def _activation(kind: Activation, gated: bool) -> Part:
    def build(load: Loader) -> Compute:
        ops, table = load.ops, load.table(_WIDTH * (1 + gated), deviation=1.5)
        op = ops.gated_activation if gated else ops.activation
        return lambda ids, positions, attend: op(ops.take_rows(table, ids), kind)

    return Part(f"{'gated ' * gated}{kind}", _WIDTH, build)


def _on_heads(name: str, rotated: int | None) -> Part:
    """Rope, or with None a norm of each head. Only attention turns heads back into columns."""
    layer = _layer(2, 1)

    def build(load: Loader) -> Compute:
        ops, table, weight = load.ops, load.table(4 * _HEAD), load.constant(load.normal(_HEAD))
        angles = np.tile(load.normal(TOKENS, (rotated or 2) // 2, deviation=3), 2)
        cos, sin = load.constant(np.cos(angles)), load.constant(np.sin(angles))

        def compute(ids: Any, positions: Any, attend: Any) -> Any:
            q, k, v = ops.split_heads(ops.take_rows(table, ids), (2, 1, 1), _HEAD)
            if rotated is None:
                return attend(ops.rms_norm(q, weight, _EPS), ops.rms_norm(k, weight, _EPS), v)
            q, k = ops.rope(q, k, ops.take_rows(cos, ids), ops.take_rows(sin, ids))
            return attend(q, k, v)

        return compute

    return Part(name, 2 * _HEAD, build, layer)


def _experts(top_k: int, renormalize: bool, kind: Activation) -> Part:
    def build(load: Loader) -> Compute:
        ops, table = load.ops, load.table(64)
        # Far apart, so that rounding does not change which experts are chosen.
        scores = np.tile(np.arange(5) / 2, (TOKENS, 1))
        router = load.constant(load.random.permuted(scores, axis=1))
        gate_up = load.constant(load.normal(5, 2 * 32, 64, deviation=1 / 8))
        down = load.constant(load.normal(5, 64, 32, deviation=1 / 3))
        return lambda ids, positions, attend: ops.experts(
            ops.take_rows(table, ids),
            ops.take_rows(router, ids),
            gate_up,
            down,
            top_k,
            renormalize,
            kind,
        )

    return Part(f"{top_k} experts, {renormalize=}", 64, build, requires=(Feature.EXPERTS,))


def _torch_code(load: Loader) -> Compute:
    ops, table = load.ops, load.table(_WIDTH)
    if isinstance(ops, ReferenceOps):
        return lambda ids, positions, attend: np.sin(table[ids][:, ::-1]) + positions[:, None] % 2
    import torch

    def compute(ids: Any, positions: Any, attend: Any) -> Any:
        x = torch.nn.functional.embedding(ids, table)
        return torch.sin(x.flip(1)) + (positions[:, None] % 2).to(x.dtype)

    return compute


_KINDS: tuple[Activation, ...] = get_args(Activation)
PLAIN = attention_part("plain attention", PLAIN_LAYER)
GROUPED = attention_part("6 heads on 2 KV heads", _layer(6, 2))
EMBEDDING, LINEAR = Part("embedding", 256, _embedding), Part("linear", 64, _linear)

PARTS: dict[str, tuple[Part, ...]] = {
    "ops.embedding": (EMBEDDING,),
    "ops.linear": (LINEAR,),
    "ops.rms-norm": (Part("rms_norm", _WIDTH, _rms_norm), _on_heads("rms_norm of heads", None)),
    "ops.add-rms-norm": (Part("add_rms_norm", _WIDTH, _add_rms_norm),),
    "ops.layer-norm": (Part("layer_norm", _WIDTH, _layer_norm),),
    "ops.rope": (_on_heads("rope", _HEAD), _on_heads("rope on half of a head", _HEAD // 2)),
    "ops.activation": tuple(_activation(kind, gated=False) for kind in _KINDS),
    "ops.gated-activation": tuple(_activation(kind, gated=True) for kind in _KINDS),
    "ops.softcap": (Part("softcap", _WIDTH, _softcap),),
    "attention.causal": (PLAIN,),
    "attention.grouped-heads": (GROUPED,),
    **{
        f"attention.head-size-{size}": (attention_part(f"head size {size}", _layer(2, 1, size)),)
        for size in (32, 64, 80, 128)
    },
    "attention.scale": (attention_part("scale 0.3", replace(_layer(2, 1), scale=0.3)),),
    "attention.window": (attention_part("window 7", replace(_layer(2, 1), window=7)),),
    "attention.softcap": (attention_part("softcap 1.5", replace(_layer(2, 1), softcap=1.5)),),
    "feature.experts": (_experts(2, True, "silu"), _experts(3, False, "gelu_tanh")),
    "feature.torch-modules": (
        Part("torch code", _WIDTH, _torch_code, requires=(Feature.TORCH_MODULES,)),
    ),
}
"""By the check that judges them."""
