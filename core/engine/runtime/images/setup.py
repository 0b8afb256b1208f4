"""Whether an engine takes images, and if not, why."""

import os
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec

from engine._errors import ConfigError
from engine._settings import Settings
from engine.contract import WorkerConfig
from engine.models.definition import Definition
from engine.models.layers.decoder import Decoder
from engine.models.layers.vision import Vision

_DEFAULT_LIMIT = 999


def with_images(definition: Definition, settings: Settings) -> Definition:
    """The model takes images if it can, on a platform that has all that they need."""
    check_settings(settings)
    if isinstance(definition, Decoder) and not _why_text_only(definition, settings):
        return replace(definition, takes_images=True)
    return definition


def vision_of(definition: Definition) -> Vision | None:
    return definition.vision if isinstance(definition, Decoder) and not definition.pooler else None


def image_refusal(definition: Definition, settings: Settings, config: WorkerConfig) -> str | None:
    """What to tell a request with an image, unless the engine takes it."""
    vision, cause = vision_of(definition), _why_text_only(definition, settings)
    if vision and not cause and config.model.input_size is None:
        missing = ", ".join(sorted(vision.requires - config.capabilities.features))
        cause = f"the platform lacks {missing or 'what they need'}. Use another platform."
    return cause and f"Images are refused, since {cause}"


def _why_text_only(definition: Definition, settings: Settings) -> str | None:
    """With the remedy. The platform's features are checked later."""
    limit = image_limit(settings)
    if vision_of(definition) is None:
        return "this model has no vision tower that the engine runs. Send only text."
    if settings.language_model_only:
        return "--language-model-only is set. Start without it."
    if limit == 0:
        return "--limit-mm-per-prompt allows none. Raise it."
    if settings.skip_tokenizer_init:
        return "they need a tokenizer. Start without --skip-tokenizer-init."
    if find_spec("PIL") is None:
        return "they need Pillow. Run `pip install pillow`, and start again."
    return None


def image_limit(settings: Settings) -> int:
    """Other kinds of input are always refused, so their limits say nothing."""
    limits = dict(settings.limit_mm_per_prompt or {})
    limit = limits.pop("image", _DEFAULT_LIMIT)
    if isinstance(limit, Mapping):  # vLLM's longer form, whose sizes only guide its profiling.
        limit = limit.get("count", _DEFAULT_LIMIT)
    if type(limit) is not int or limit < 0 or limits.keys() - {"video", "audio"}:
        raise ConfigError('--limit-mm-per-prompt is not valid. Write it as {"image": 4}.')
    return limit


def check_settings(settings: Settings) -> None:
    image_limit(settings)
    if (folder := settings.allowed_local_media_path) and not os.path.isdir(folder):
        raise ConfigError(f"--allowed-local-media-path {folder} is not a folder. Name one.")
    for name in settings.allowed_media_domains or ():
        if not name or set(name) & set("/*@, ") or name.count(":") == 1:
            raise ConfigError(
                f"--allowed-media-domains has {name!r}. Give whole host names, without a scheme, "
                "a port or a wildcard, as in upload.wikimedia.org."
            )
