"""An adapter that is named in place of a model, and the model that it was trained on."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine._errors import ModelError
from engine.models.checkpoints.repository import Repository
from engine.models.lora.adapter import Adapter
from engine.models.lora.config import CONFIG_FILE

_MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "lm_head.weight")


def is_adapter(repository: Repository) -> bool:
    """Some trainers save a config.json beside an adapter, and some an adapter beside a model."""
    names = [name + suffix for name in _MODEL_FILES for suffix in ("", ".index.json")]
    folder = repository.snapshot or Path(repository.name)
    # First, so that a model that is already here costs no request to the hub.
    if any((folder / name).is_file() for name in names):
        return False
    with suppress(ModelError):
        if repository.find(CONFIG_FILE):
            return not set(names) & set(repository.list_files())
    return False


def holder_of(model: Repository, adapter: Adapter | None, *filenames: str) -> Repository:
    """The adapter's repository if it has any of these files, and else the model's."""
    return adapter.repository if adapter and any(map(adapter.repository.find, filenames)) else model


def base_name(adapter: Adapter) -> str:
    if not adapter.config.base:
        raise adapter.error(
            "does not name its base model", f"Set base_model_name_or_path in its {CONFIG_FILE}."
        )
    return adapter.config.base


def with_vocabulary(
    adapter: Adapter, config: Mapping[str, Any], overrides: Mapping[str, Any] | None
) -> Mapping[str, Any] | None:
    """The overrides of the base's config.json, for an adapter that was given more tokens."""
    stated = (config.get("text_config") or config).get("vocab_size")
    for name, change in adapter.changes().items():
        if change.full and name.endswith(_EMBEDDINGS) and change.full.shape[:1] != (stated,):
            return {"vocab_size": change.full.shape[0], **(overrides or {})}
    return overrides
