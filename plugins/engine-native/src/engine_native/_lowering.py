"""From a graph to a plan: calls of `_kernels.Program` over buffers that are reused, as JSON."""

from collections import defaultdict
from enum import Enum
from typing import Any, NotRequired, TypedDict

from engine_native._graph import Broadcast, Node, Parameter, Value, dependencies, require
from engine_native._kernels import Axis
from engine_native._lora import Target

Argument = list[Any]
"""A kind, and then its fields: `view`, `parameter`, `broadcast`, `target`, `plain` or an enum."""

# These may overwrite their first argument, whose row is still in the CPU cache.
_IN_PLACE = {
    *("activation", "add", "gated_activation", "layer_norm", "rms_norm", "scale", "softcap"),
    *("binary", "binary_constant", "binary_number", "softmax", "unary", "add_lora"),
}


class Plan(TypedDict):
    buffers: list[tuple[int, str]]
    """The width and the axis of each."""
    calls: list[tuple[str, list[Argument]]]
    result: Argument
    max_top_k: int
    parameters: list[dict[str, Any]]
    """Where each weight is, and in which layout. The packer fills them in."""
    is_in_memory: NotRequired[bool]
    """The weights are in no file on disk, so the system does not count them as free memory."""


def lower(result: Value) -> tuple[Plan, list[Parameter]]:
    """The parameters come in the order of their first use."""
    require(result.node.axis is Axis.logit_rows, "a model whose output is not at the logit rows")
    nodes = dependencies(result)
    buffer_of, buffers = _assign_buffers(nodes)
    parameters: dict[Parameter, int] = {}

    def encode(argument: object) -> Argument:
        if isinstance(argument, Value):
            return ["view", buffer_of[argument.node], argument.offset, argument.width]
        if isinstance(argument, Parameter):
            return ["parameter", parameters.setdefault(argument, len(parameters))]
        if isinstance(argument, Broadcast):
            return ["broadcast", *argument]
        if isinstance(argument, Target):
            return ["target", *argument]
        if isinstance(argument, Enum):
            return [type(argument).__name__, argument.name]
        return ["plain", argument]

    calls = [
        (node.op, [encode(x) for x in (Value(node, 0, node.width), *node.arguments)])
        for node in nodes
    ]
    top_k = max((node.width for node in nodes if node.op == "route"), default=0)
    plan = Plan(buffers=buffers, calls=calls, result=encode(result), max_top_k=top_k, parameters=[])
    return plan, list(parameters)


def _assign_buffers(nodes: list[Node]) -> tuple[dict[Node, int], list[tuple[int, str]]]:
    """A buffer is reused only at its own width: in a fused stage, threads are at different ops, and
    a row must not overlap another thread's rows of an earlier value."""
    last_reader = {source: node for node in nodes for source in node.inputs}
    buffer_of: dict[Node, int] = {}
    buffers: list[tuple[int, str]] = []
    free: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
    for node in nodes:
        shape = node.width, node.axis.name
        if _may_overwrite_first(node) and last_reader[node.inputs[0]] is node:
            buffer_of[node] = buffer_of[node.inputs[0]]
        elif free[shape]:
            buffer_of[node] = free[shape].pop()
        else:
            buffer_of[node] = len(buffers)
            buffers.append(shape)
        for source in dict.fromkeys(node.inputs):
            if last_reader[source] is node and buffer_of[source] != buffer_of[node]:
                free[buffers[buffer_of[source]]].append(buffer_of[source])
    return buffer_of, buffers


def _may_overwrite_first(node: Node) -> bool:
    """An op may not if it also reads other columns of that buffer."""
    if node.op not in _IN_PLACE:
        return False
    first: Value = node.arguments[0]
    return first.offset == 0 and node.inputs.count(first.node) == 1
