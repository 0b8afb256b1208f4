"""A model's config.json."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from engine._errors import ModelError
from engine.contract import EngineError
from engine.models.checkpoints.repository import Repository
from engine.models.definition import not_implemented
from engine.models.overrides import check_keys, overridden, override_rope, with_text_overrides


def read_config(
    repository: Repository,
    trust_remote_code: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> Any:
    settings = repository.read_json("config.json")
    return parse_config(settings, repository, trust_remote_code, overrides)


def parse_config(
    settings: dict[str, Any] | None,
    repository: Repository,
    trust_remote_code: bool,
    overrides: Mapping[str, Any] | None = None,
) -> Any:
    """The config as transformers reads it: with its defaults and its current key names."""
    if settings is None:
        raise ModelError(
            f"{repository.name} has no config.json. Name a model in Hugging Face's format, "
            f"a GGUF file, or one quantization of several, as in {repository.name}:Q4_K_M."
        )
    if not overrides:
        with config_errors(repository.name):
            return _parse(settings, repository, trust_remote_code)
    overrides = with_text_overrides(settings, overrides)
    with config_errors(repository.name, overridden=True):
        changed = overridden(settings, overrides)
        config = _parse(changed, repository, trust_remote_code)
        if changed.get("model_type") in CONFIG_MAPPING:
            check_keys(config, settings, overrides)
        else:  # The model's own class has read the file itself. Its code may use any key.
            config = type(config).from_dict(copy.deepcopy(changed), name_or_path=repository.name)
        override_rope(config, overrides)
    return config


def _parse(settings: dict[str, Any], repository: Repository, trust_remote_code: bool) -> Any:
    # Only Gemma 4's definition reads this key, and checks its contents.
    if settings.get("per_layer_config") and "gemma4" not in str(settings.get("model_type")):
        raise not_implemented("per_layer_config")
    if (kind := settings.get("model_type")) in CONFIG_MAPPING:
        config = AutoConfig.for_model(**copy.deepcopy(settings))
        config.name_or_path = repository.name  # AutoTokenizer corrects some models by name.
        if getattr(config, "eos_token_id", None) is None and "text_config" in settings:
            config.eos_token_id = getattr(config.get_text_config(), "eos_token_id", None)
        # transformers 4 read this from `text_config`, and 5 reads it only from the top.
        if (settings.get("text_config") or {}).get("tie_word_embeddings"):
            config.tie_word_embeddings = settings.get("tie_word_embeddings", True)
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
def config_errors(name: str, overridden: bool = False, file: str = "config.json") -> Iterator[None]:
    try:
        yield
    except EngineError:
        raise
    except Exception as error:  # transformers' checks raise errors of many unrelated types.
        detail = " ".join(str(error).split())[:300]
        how, culprit = (" with --hf-overrides", "the flag") if overridden else ("", "the file")
        raise ModelError(
            f"The {file} of {name} is not valid{how} ({type(error).__name__}: {detail}). "
            f"Fix {culprit}."
        ) from error
