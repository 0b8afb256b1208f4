"""Cases for bidirectional attention and input embeddings."""

from functools import cache
from typing import Any

from engine.contract import Feature
from engine_conformance._running._cases._synthetic import (
    Case,
    Compute,
    Loader,
    attention_case,
    projected,
)
from engine_conformance._shapes import Shapes


def bidirectional(shapes: Shapes, name: str, *sizes: int, **fields: Any) -> Case:
    """The sizes and fields are those of `Shapes.layer`."""
    case = attention_case(name, shapes.layer(*sizes, bidirectional=True, **fields))
    return case._replace(requires=(*case.requires, Feature.BIDIRECTIONAL_ATTENTION))


def encoder_layer(shapes: Shapes) -> Case:
    return projected(bidirectional(shapes, "an encoder's layer", 2, 2), shapes)


@cache
def embeddings(shapes: Shapes) -> Case:
    width = shapes.width(40)

    def build(load: Loader) -> Compute:
        ops, table = load.ops, load.table(width)
        return lambda ids, given, _: ops.add(given, ops.take_rows(table, ids))

    return Case("input embeddings", width, build, requires=(Feature.INPUT_EMBEDDINGS,))
