"""What core needs from the definition of a model."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from engine._errors import ModelError
from engine.contract import Activation, Feature, Forward, LayerSpec, ModelSpec
from engine.models.families.parts import Parts

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class Definition(Protocol):
    """A family with its sizes filled in. It is plain data, since it travels to the workers."""

    @property
    def spec(self) -> ModelSpec:
        """Of the whole model, however many ranks there are."""

    @property
    def max_positions(self) -> int: ...

    def build(self, parts: Parts[Any], max_model_len: int) -> Forward[Any]: ...


def stated_architectures(config: Any) -> list[str]:
    """Without what a trainer's wrapper adds to a class's name."""
    names = (re.sub("^FSDP|WithValueHead$", "", name) for name in config.architectures or ())
    return [name for name in names if name != "AutoModelForCausalLM"]


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ModelError(
            f"The activation {name!r} is not implemented. "
            f"Use a model with one of: {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


def model_spec(
    config: Any, architecture: str, layers: Iterable[LayerSpec], *requires: Feature
) -> ModelSpec:
    spec = ModelSpec(
        architecture=architecture,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(layers),
        stored_dtype=str(config.dtype or "float32").removeprefix("torch."),
        requires=frozenset(requires),
    )
    if not spec.layers or any(layer.heads % layer.kv_heads for layer in spec.layers):
        raise ValueError("it needs layers, and num_key_value_heads must divide their heads.")
    return spec


def refuse(config: Any, **implemented: object) -> None:
    """Each keyword is a setting, with the one value of it that is implemented."""
    for name, value in implemented.items():
        if (found := getattr(config, name, None)) not in (None, value):
            raise not_implemented(f"{name} = {found!r}")


def not_implemented(setting: str) -> ModelError:
    return ModelError(
        f"This model has {setting}, which changes its results and is not implemented. "
        "Use another model."
    )
