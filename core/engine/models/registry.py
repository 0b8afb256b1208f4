"""From a model's config.json to its definition."""

from collections.abc import Callable
from typing import Any

from transformers import AutoConfig

from engine._errors import ModelError
from engine.models.family import Definition
from engine.models.llama import Llama
from engine.models.repository import Repository

_FAMILIES: dict[str, Callable[[Any], Definition]] = {
    "LlamaForCausalLM": Llama.from_config,
}


def read_config(repository: Repository) -> Any:
    """The model's configuration, with transformers' defaults and today's spellings."""
    settings = repository.read_json("config.json")
    if settings is None:
        raise ModelError(
            f"{repository.name} has no config.json. Name a model in Hugging Face's format."
        )
    _family_of(settings.get("architectures"), repository.name)
    if settings.get("quantization_config"):
        raise ModelError(
            f"{repository.name} is stored quantized (quantization_config), which is not "
            "implemented. Use the model's unquantized checkpoint."
        )
    try:
        return AutoConfig.for_model(**settings)
    except Exception as error:  # Its checks raise errors of many unrelated types.
        detail = " ".join(str(error).split())[:300]
        raise ModelError(
            f"The config.json of {repository.name} is not valid: {detail} Mend the file."
        ) from error


def define(config: Any) -> Definition:
    return _family_of(config.architectures, config.model_type)(config)


def _family_of(architectures: Any, model: str) -> Callable[[Any], Definition]:
    for name, family in _FAMILIES.items():
        if name in (architectures or ()):
            return family
    raise ModelError(
        f"The architecture of {model} is {architectures or 'not stated in config.json'}, which is "
        f"not implemented. Use a model with one of: {', '.join(_FAMILIES)}."
    )
