"""Parts for bidirectional attention, input embeddings and LoRA."""

from functools import cache
from typing import Any

from engine.contract import Feature
from engine_conformance._running._synthetic import Compute, Loader, Part, attention_part, projected
from engine_conformance._shapes import Shapes


def bidirectional(shapes: Shapes, name: str, *sizes: int, **fields: Any) -> Part:
    """The sizes and fields are those of `Shapes.layer`."""
    part = attention_part(name, shapes.layer(*sizes, bidirectional=True, **fields))
    return part._replace(requires=(*part.requires, Feature.BIDIRECTIONAL_ATTENTION))


def encoder_layer(shapes: Shapes) -> Part:
    return projected(bidirectional(shapes, "an encoder's layer", 2, 2), shapes)


@cache
def embeddings(shapes: Shapes) -> Part:
    width = shapes.width(40)

    def build(load: Loader) -> Compute:
        ops, table = load.ops, load.table(width)
        return lambda ids, given, _: ops.add(given, ops.take_rows(table, ids))

    return Part("input embeddings", width, build, requires=(Feature.INPUT_EMBEDDINGS,))


@cache
def lora_targets(shapes: Shapes) -> list[Part]:
    inputs, wide, narrow = shapes.hidden, shapes.width(80), shapes.width(24)
    return [
        _adapted("a target of three parts", inputs, wide, narrow, narrow),
        _adapted("a target with a bias", shapes.width(136), inputs, bias=True),
        _adapted("a target on the rows of the logits", inputs, narrow, at_logit_rows=True),
    ]


def _adapted(
    name: str, inputs: int, *outputs: int, bias: bool = False, at_logit_rows: bool = False
) -> Part:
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
    return Part(name, width, build, None, (Feature.LORA,), lora=lora, at_logit_rows=at_logit_rows)
