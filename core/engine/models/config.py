"""A model's config.json."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from engine._errors import ModelError
from engine.contract import EngineError
from engine.models.checkpoints.repository import Repository
from engine.models.definition import not_implemented


def read_config(repository: Repository, trust_remote_code: bool = False) -> Any:
    return parse_config(repository.read_json("config.json"), repository, trust_remote_code)


def parse_config(
    settings: dict[str, Any] | None, repository: Repository, trust_remote_code: bool
) -> Any:
    """The model's configuration, with transformers' defaults and today's spellings."""
    if settings is None:
        raise ModelError(
            f"{repository.name} has no config.json. Name a model in Hugging Face's format, "
            f"a GGUF file, or one quantization of several, as in {repository.name}:Q4_K_M."
        )
    # Gemma 4's definition reads it, and refuses what it cannot follow.
    if settings.get("per_layer_config") and "gemma4" not in str(settings.get("model_type")):
        raise not_implemented("per_layer_config")
    with blaming_config(repository.name):
        if (kind := settings.get("model_type")) in CONFIG_MAPPING:
            config = AutoConfig.for_model(**copy.deepcopy(settings))
            config.name_or_path = repository.name  # AutoTokenizer corrects some models by name.
            if getattr(config, "eos_token_id", None) is None and "text_config" in settings:
                config.eos_token_id = getattr(config.get_text_config(), "eos_token_id", None)
            return config
        if "auto_map" not in settings:
            raise ModelError(
                f"The model_type of {repository.name} is {kind!r}, which transformers does not "
                "know. Check config.json, or upgrade transformers."
            )
        if not trust_remote_code:
            raise ModelError(
                f"{repository.name} needs the Python code that comes with it. "
                "If you trust that code, add --trust-remote-code."
            )
        return AutoConfig.from_pretrained(
            repository.name,
            revision=repository.revision,
            cache_dir=repository.download_dir,
            trust_remote_code=True,
        )


@contextmanager
def blaming_config(name: str) -> Iterator[None]:
    try:
        yield
    except EngineError:
        raise
    except Exception as error:  # transformers' checks raise errors of many unrelated types.
        detail = " ".join(str(error).split())[:300]
        raise ModelError(
            f"The config.json of {name} is not valid ({type(error).__name__}: {detail}). "
            "Fix the file."
        ) from error
