"""Cases with one size as large as in the largest real models."""

from dataclasses import replace
from typing import Any

import numpy as np

from engine.contract import LayerSpec
from engine_conformance._running._cases._ops import experts, on_heads
from engine_conformance._running._cases._synthetic import (
    INPUT_VOCAB,
    Case,
    Compute,
    Loader,
    attention_case,
    projected,
)
from engine_conformance._shapes import Shapes

FIRST_NEEDLE = INPUT_VOCAB // 2
"""In `needle_case`, the tokens from here on each weigh as much as 60,000 of those below."""


def many_heads(shapes: Shapes) -> list[Case]:
    """Those of Llama 405B, Falcon 7B, Qwen2.5 7B and Llama 2 13B."""
    cases = [
        attention_case(f"{heads} heads on {kv_heads} KV heads", shapes.layer(heads, kv_heads))
        for heads, kv_heads in ((128, 8), (71, 1), (28, 4), (40, 40))
    ]
    cases.append(on_heads(shapes, "rope on 40 heads", shapes.head_size, heads=40))
    cases.append(on_heads(shapes, "rms_norm of 40 heads", None, heads=40))
    return [projected(case, shapes) for case in cases]


def large_heads(shapes: Shapes) -> list[Case]:
    """Those of Phi-3, DeepSeek without its compressed cache, Gemma 3 and Gemma 4."""
    cases = [attention_case(f"head size {n}", shapes.layer(2, 1, n)) for n in (96, 192, 256, 512)]
    large = replace(shapes, head_size=256)
    cases += [on_heads(large, f"rope on {n} of 256 channels", n) for n in (64, 256)]
    return [projected(case, shapes) for case in cases]


def wide_rows(shapes: Shapes) -> list[Case]:
    """The hidden sizes of gpt-oss and Nemotron-4 340B, and the MLP of Llama 405B."""
    cases = [_norms(shapes.width(hidden)) for hidden in (2880, 18432)]
    return [projected(case, shapes) for case in (*cases, _mlp(shapes, shapes.width(53248)))]


def many_experts(shapes: Shapes) -> list[Case]:
    """Those of Llama 4, Qwen3 and Qwen3-Next."""
    return [
        experts(shapes, 16, 1, False, "silu"),
        experts(shapes, 128, 8, True, "silu"),
        experts(shapes, 512, 10, True, "silu"),
    ]


def needle_case(name: str, layer: LayerSpec) -> Case:
    """Attention in which single tokens still matter after 100,000 others, and so do those."""
    counts, size = (layer.heads, layer.kv_heads, layer.kv_heads), layer.head_size

    def build(load: Loader) -> Compute:
        ops = load.ops
        q, k, v = (load.normal(INPUT_VOCAB, count, size) for count in counts)
        q *= 0.5 / (layer.scale * size**0.5)
        q[..., 0], k[..., 0] = 1 / layer.scale, 0
        k[FIRST_NEEDLE:, :, 0] = 11
        v[:FIRST_NEEDLE] += 2
        table = load.constant(np.concatenate([q, k, v], axis=1).reshape(INPUT_VOCAB, -1))
        return lambda ids, positions, attend: attend(
            *ops.split_heads(ops.take_rows(table, ids), counts, size)
        )

    return Case(name, layer.heads * size, build, layer)


def _norms(hidden: int) -> Case:
    def build(load: Loader) -> Compute:
        ops, values = load.ops, load.normal(INPUT_VOCAB, hidden)
        # A sum that stops early, or a tile that is left out, then changes every column.
        values[:, -64:] *= (hidden / 64) ** 0.5
        matrix, residuals = load.matrix(values, role="embedding"), load.table(hidden)
        weight, bias = (load.constant(load.normal(hidden)) for _ in range(2))

        def compute(ids: Any, positions: Any, attend: Any) -> Any:
            x = ops.embedding(ids, matrix)
            normal, total = ops.add_rms_norm(x, ops.take_rows(residuals, ids), weight, 1e-5)
            others = ops.add(
                ops.rms_norm(x, weight, 1e-5), ops.layer_norm(total, weight, bias, 1e-5)
            )
            return ops.scale(ops.add(normal, others), 0.5)

        return compute

    return Case(f"embedding and norms of {hidden} columns", hidden, build, hidden=hidden)


def _mlp(shapes: Shapes, inner: int) -> Case:
    def build(load: Loader) -> Compute:
        ops, table = load.ops, load.table(shapes.hidden)
        matrix = load.matrix(load.normal(2 * inner, shapes.hidden, deviation=shapes.hidden**-0.5))
        bias = load.constant(load.normal(2 * inner, deviation=0.5))
        return lambda ids, positions, attend: ops.gated_activation(
            ops.linear(ops.take_rows(table, ids), matrix, bias), "silu"
        )

    return Case(f"a gated MLP of {inner} columns", inner, build)
