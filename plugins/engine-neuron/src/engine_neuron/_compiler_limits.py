"""The limits of Neuron's compiler, checked on a traced graph in simulation."""

from collections.abc import Callable
from typing import Any

import torch

from engine.contract import Unsupported

# The chip computes in 32 bits at most, and its compiler silently narrows wider types.
_TOO_WIDE = (torch.int64, torch.uint64, torch.float64, torch.complex64, torch.complex128)
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def checking_backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """A backend for `torch.compile` that runs the graph as traced, if a NeuronCore could."""
    for node in graph.graph.nodes:
        result = node.meta.get("example_value")
        for value in result if isinstance(result, tuple | list) else [result]:
            if violation := _violation(value):
                raise Unsupported(f"A NeuronCore cannot run this graph: {node.name} {violation}.")
    return graph.forward


def _violation(value: object) -> str | None:
    if isinstance(value, _SYMBOLS):
        return "reads a tensor's value on the host"
    if isinstance(value, torch.Tensor):
        if value.dtype in _TOO_WIDE:
            return f"is {value.dtype}"
        if any(isinstance(size, _SYMBOLS) for size in value.shape):
            return "has a shape that depends on data"
    return None
