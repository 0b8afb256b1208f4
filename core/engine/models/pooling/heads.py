"""What a decoder that pools has in place of its language model's head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from engine.models.checkpoints.weights import rows_at
from engine.models.layers.parts import Parts, Projection

Tensor = TypeVar("Tensor")
Run = Callable[[Tensor], Tensor]
_LM_HEAD = "lm_head.weight"


@dataclass(frozen=True, kw_only=True)
class Head:
    """With neither field, the model gives its hidden states."""

    labels: int = 0
    """The rows of a stored `score`."""
    token_ids: tuple[int, ...] = ()
    """The only tokens whose logits are computed."""


def vocabulary(
    head: Head | None, parts: Parts[Tensor], name: str, size: int, width: int, tied: bool
) -> tuple[Run[Tensor], Run[Tensor]]:
    """As `Parts.vocabulary`, which it is without a head."""
    if head is None:
        return parts.vocabulary(name, size, width, tied)
    only_head = tied and not parts.has(name) and parts.has(_LM_HEAD)
    table = parts.take(_LM_HEAD if only_head else name, size, width)
    embed, _ = parts.embedding(table)
    if head.token_ids:
        whole = table if tied and not parts.has(_LM_HEAD) else parts.take(_LM_HEAD, size, width)
        return embed, classifier(parts, Projection(rows_at(whole, head.token_ids), None))
    parts.checkpoint.discard(_LM_HEAD)
    if head.labels:
        return embed, classifier(parts, parts.projection("score", head.labels, width))
    return embed, lambda x: x


def classifier(parts: Parts[Tensor], projection: Projection) -> Run[Tensor]:
    """Every rank has it whole. Like a router it is small, and too exact a thing to round."""
    ops = parts.ops
    matrix = ops.matrix(replace(projection.weight, role="router", packed=None))
    bias = ops.constant(projection.bias) if projection.bias else None
    return lambda x: ops.linear(x, matrix, bias)
