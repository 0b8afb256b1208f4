"""Cases for LoRA, and random adapters for them."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from engine.contract import Feature, LoraMatrices
from engine_conformance._running._cases._seq_inputs import Adapter
from engine_conformance._running._cases._synthetic import Case, Compute, Loader
from engine_conformance._shapes import Shapes


@cache
def lora_targets(shapes: Shapes) -> list[Case]:
    inputs, wide, narrow = shapes.hidden, shapes.width(80), shapes.width(24)
    return [
        _adapted("a target of three parts", inputs, wide, narrow, narrow),
        _adapted("a target with a bias", shapes.width(136), inputs, bias=True),
        _adapted("a target on the rows of the logits", inputs, narrow, at_logit_rows=True),
    ]


def _adapted(
    name: str, inputs: int, *outputs: int, bias: bool = False, at_logit_rows: bool = False
) -> Case:
    width = sum(outputs)

    def build(load: Loader) -> Compute:
        ops, table = load.ops, load.table(inputs)
        matrix = load.matrix(load.normal(width, inputs, deviation=inputs**-0.5))
        offsets = load.constant(load.normal(width)) if bias else None
        target = ops.lora_target(name, inputs, outputs)

        def compute(ids: Any, slots: Any, rows: Any) -> Any:
            x = ops.take_rows(table, ids)
            if at_logit_rows:
                x, slots = ops.take_rows(x, rows), ops.take_rows(slots, rows)
            return ops.add_lora(ops.linear(x, matrix, offsets), x, target, slots)

        return compute

    lora = inputs, *outputs
    return Case(name, width, build, None, (Feature.LORA,), lora=lora, at_logit_rows=at_logit_rows)


def random_adapter(
    targets: Mapping[str, tuple[int, ...]], ranks: Sequence[int], random: np.random.Generator
) -> Adapter:
    """`targets` are as `Case.lora`. Their parts cycle through `ranks`; rank 0 is None."""
    turns = iter(np.resize(ranks, sum(len(widths) - 1 for widths in targets.values())).tolist())

    def matrices(inputs: int, outputs: int, rank: int) -> LoraMatrices | None:
        if not rank:
            return None
        a = random.normal(0, inputs**-0.5, (rank, inputs))
        b = random.normal(0, rank**-0.5, (outputs, rank))
        return LoraMatrices(a=a.astype(np.float32), b=b.astype(np.float32))

    adapter = {
        name: [matrices(inputs, width, next(turns)) for width in outputs]
        for name, (inputs, *outputs) in targets.items()
    }
    return {name: parts for name, parts in adapter.items() if any(parts)}
