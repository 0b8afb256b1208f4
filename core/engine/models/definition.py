"""What core needs from the definition of a model."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

from engine._errors import ModelError
from engine.contract import Activation, Feature, Forward, LayerSpec, ModelSpec
from engine.models.layers.builder import Builder
from engine.models.lora.adapter import Adapter
from engine.models.pooling.heads import Head
from engine.models.pooling.pooler import Pooler
from engine.models.sharding import Shard, check_divides

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True, kw_only=True)
class Definition(ABC):
    """A model family with one checkpoint's settings. It is plain data, pickled for the workers."""

    spec: ModelSpec
    """The unsharded model, as on a platform that has every feature."""
    max_positions: int
    default_positions: int | None = None
    """The default of --max-model-len, if that is not `max_positions`."""
    long_rope_after: int | None = None
    """With LongRoPE, the sequence length past which `long_factor` replaces `short_factor`."""
    unused: tuple[str, ...] = ()
    """Prefixes of checkpoint tensors to ignore, without any leading `model.`."""
    aliases: tuple[tuple[str, str], ...] = ()
    """Pairs of a substring of a tensor name and another spelling that a checkpoint may use."""
    pooler: Pooler | None = None
    """Set for a model that embeds or classifies instead of generating."""
    head: Head | None = None
    """With a `pooler`, what replaces the LM head."""
    adapter: Adapter | None = None
    """A LoRA adapter to merge into the weights at load."""

    def is_conv1d(self, name: str) -> bool:
        """Whether this linear layer's matrix is stored as `[in, out]`."""
        return False

    def share(self, ranks: int, features: Set[Feature]) -> ModelSpec:
        """The spec of one tensor-parallel shard, on a platform with these features."""
        check_divides(self.spec, ranks)
        return replace(self.spec, layers=tuple(map(Shard(0, ranks).layer, self.spec.layers)))

    @abstractmethod
    def build(self, builder: Builder[Any]) -> Forward[Any]: ...


def stated_architectures(config: Any) -> list[str]:
    """`config.architectures`, without the prefixes and suffixes that trainers add."""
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
        raise ValueError("it needs attention, and num_key_value_heads must divide its heads.")
    return spec


def require_settings(config: Any, **implemented: object) -> None:
    """Raises unless each named setting is unset or has the given value."""
    for name, value in implemented.items():
        if (found := getattr(config, name, None)) not in (None, value):
            raise not_implemented(f"{name} = {found!r}")


def not_implemented(setting: str) -> ModelError:
    return ModelError(
        f"This model has {setting}, which changes its results and is not implemented. "
        "Use another model."
    )
