"""The head that a pooling decoder has in place of its LM head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from engine.models.checkpoints.weights import selected
from engine.models.layers.builder import Builder, Projection

Tensor = TypeVar("Tensor")
LayerFn = Callable[[Tensor], Tensor]
_LM_HEAD = "lm_head.weight"


@dataclass(frozen=True, kw_only=True)
class Head:
    """With neither field, the model gives its hidden states."""

    labels: int = 0
    """The number of labels of a sequence classifier, whose matrix is `score`."""
    token_ids: tuple[int, ...] = ()
    """The only tokens whose logits are computed."""


def embedding_and_head(
    head: Head | None, builder: Builder[Tensor], name: str, size: int, width: int, tied: bool
) -> tuple[LayerFn[Tensor], LayerFn[Tensor]]:
    """The token embedding and this head. With no `head`, that is the LM head."""
    if head is None:
        return builder.embedding_and_head(name, size, width, tied)
    only_head = tied and not builder.has(name) and builder.has(_LM_HEAD)
    table = builder.take(_LM_HEAD if only_head else name, size, width)
    embed, _ = builder.embedding(table)
    if head.token_ids:
        full = table if tied and not builder.has(_LM_HEAD) else builder.take(_LM_HEAD, size, width)
        return embed, classifier(builder, Projection(selected(full, head.token_ids), None))
    builder.checkpoint.discard(_LM_HEAD)
    if head.labels:
        return embed, classifier(builder, builder.projection("score", head.labels, width))
    return embed, lambda x: x


def classifier(builder: Builder[Tensor], projection: Projection) -> LayerFn[Tensor]:
    """Replicated on every rank. It takes a router's role, so that it is never quantized."""
    ops = builder.ops
    matrix = ops.matrix(replace(projection.weight, role="router", packed=None))
    bias = ops.constant(projection.bias) if projection.bias else None
    return lambda x: ops.linear(x, matrix, bias)
