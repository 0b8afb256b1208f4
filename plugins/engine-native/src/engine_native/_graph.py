"""The graph that the ops record instead of computing."""

import itertools
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from engine.contract import Unsupported, Weight
from engine_native._kernels import Axis

_NODE_NUMBERS = itertools.count()


@dataclass(eq=False)
class Node:
    """A call of the method of `_kernels.Program` that `op` names."""

    op: str
    width: int
    axis: Axis
    arguments: tuple[Any, ...]
    number: int = field(default_factory=lambda: next(_NODE_NUMBERS))

    @property
    def inputs(self) -> list["Node"]:
        return [value.node for value in self.arguments if isinstance(value, Value)]


@dataclass(frozen=True)
class Value:
    """Some columns of a node's result."""

    node: Node
    offset: int
    width: int
    head_size: int | None = None

    @property
    def last_axis(self) -> int:
        return self.head_size or self.width

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (self.width // self.head_size, self.head_size) if self.head_size else (self.width,)


class Broadcast(NamedTuple):
    """As in csrc/program.h."""

    run: int
    stride: int
    repeats: bool


class Role(Enum):
    """What a model uses a weight for, which decides how it is stored."""

    FLOATS = auto()
    MATRIX = auto()
    SENSITIVE_MATRIX = auto()
    """The embedding, the head or a router, which 4 bits would harm most."""


@dataclass(eq=False)
class Parameter:
    """A weight. It is read only once the whole model is recorded, and so its role is known."""

    weight: Weight
    role: Role


def record(op: str, width: int, *arguments: Any) -> Value:
    """A node with the rows of its inputs or, if it has none, with a row for each token."""
    axes = {value.node.axis for value in arguments if isinstance(value, Value)} or {Axis.tokens}
    require(len(axes) == 1, f"{op} of tensors with different rows")
    return record_on(axes.pop(), op, width, *arguments)


def record_like(x: Value, op: str, *arguments: object) -> Value:
    """A node whose first argument is `x`, and whose result has that shape."""
    return replace(record(op, x.width, x, *arguments), head_size=x.head_size)


def record_on(axis: Axis, op: str, width: int, *arguments: Any) -> Value:
    """A node whose rows differ from those of its inputs."""
    return Value(Node(op, width, axis, arguments), 0, width)


def require(condition: bool, what: str) -> None:
    """The kernels trust their shapes, so those are checked as they are recorded."""
    if not condition:
        raise Unsupported(f"The native platform cannot run {what}. Use --platform cpu.")


def dependencies(result: Value) -> list[Node]:
    """The nodes that the result depends on, in the order in which they were recorded."""
    found, unvisited = {result.node}, [result.node]
    while unvisited:
        new = set(unvisited.pop().inputs) - found
        found |= new
        unvisited += new
    return sorted(found, key=lambda node: node.number)
