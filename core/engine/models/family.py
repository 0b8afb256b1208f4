"""What core needs from the definition of a model."""

from collections.abc import Mapping
from typing import Any, Protocol

from engine._errors import ModelError
from engine.contract import Activation, Forward, ModelSpec, Ops
from engine.models.checkpoint import Checkpoint

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class Definition(Protocol):
    """A family with its sizes filled in. It is plain data, since it travels to the workers."""

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def max_positions(self) -> int: ...

    def build(self, ops: Ops[Any], checkpoint: Checkpoint, max_model_len: int) -> Forward[Any]: ...


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ModelError(
            f"The activation {name!r} is not implemented. "
            f"Use a model with one of: {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]
