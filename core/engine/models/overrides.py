"""`--hf-overrides`: changes to a model's config.json.

As in vLLM, a value replaces the file's, and a section such as `text_config` is changed key by key.
"""

from collections.abc import Mapping
from typing import Any

from engine._errors import ConfigError
from engine._settings import unknown_name_message
from engine.models.checkpoints.quantized.scheme import CONFIG_KEYS

_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")
# These describe the trained model, so they stay when the rope type changes.
_KEPT_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
# A rope of the type default reads none of these.
_SCALING_KEYS = (
    *("factor", "original_max_position_embeddings", "attention_factor", "truncate"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    *("short_factor", "long_factor", "low_freq_factor", "high_freq_factor"),
)
_POSITIVE_KEYS = (
    *("rope_theta", "partial_rotary_factor", "factor"),
    *("max_position_embeddings", "original_max_position_embeddings"),
)
_POOLING_KEYS = (
    *("classifier_from_token", "is_original_qwen3_reranker", "method", "is_matryoshka"),
    "sentence_transformers",
)
_WRAPPER_KEYS = ("architectures", "model_type", "auto_map")


def overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Applies every override but the rope's, which `override_rope` applies after parsing."""
    _check_positive(overrides)
    result = dict(settings)
    for key, value in overrides.items():
        if key in _ROPE_KEYS:
            continue
        if key in CONFIG_KEYS:
            raise ConfigError(
                f"--hf-overrides cannot set {key}, which tells how the weights are stored. "
                "Correct it in a copy of config.json."
            )
        is_section = isinstance(value, Mapping) and isinstance(settings.get(key), Mapping)
        is_section = is_section and key.endswith("_config")
        result[key] = overridden(settings[key], value) if is_section else value
    return result


def with_text_overrides(
    settings: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Copies top-level overrides into `text_config`, where a multimodal model reads them."""
    text, nested = settings.get("text_config"), overrides.get("text_config", {})
    if not isinstance(text, Mapping) or not isinstance(nested, Mapping):
        return overrides
    of_text = {
        key: value
        for key, value in overrides.items()
        if key not in _WRAPPER_KEYS and (key in text or key not in settings)
    }
    return {**overrides, "text_config": of_text | dict(nested)}


def check_keys(config: Any, settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    """Refuse a key that neither the file nor transformers' class has, since nothing reads it."""
    text = config.get_text_config()
    if text is not config and "text_config" in settings:
        on_top = {key for key in overrides if key in settings or hasattr(type(config), key)}
        nested = overrides["text_config"]
        config, settings = text, settings["text_config"]
        overrides = {key: value for key, value in nested.items() if key not in on_top}
    kind = type(config)
    attributes = (name for name in dir(kind) if not callable(getattr(kind, name, None)))
    known = {*settings, *attributes, *config.attribute_map, *_ROPE_KEYS, "torch_dtype"}
    known.update(_POOLING_KEYS)
    for key, value in overrides.items():
        if key not in known and value is not None:
            raise ConfigError(
                f"In --hf-overrides for a {config.model_type}, {unknown_name_message(key, known)}."
            )


def override_rope(config: Any, overrides: Mapping[str, Any]) -> None:
    """Changes a parsed config, in which `rope_parameters` holds every rope setting."""
    text, nested = config.get_text_config(), overrides.get("text_config")
    if in_section := text is not config and isinstance(nested, Mapping):
        config, overrides = text, overrides["text_config"]
    given = {key: overrides[key] for key in _ROPE_KEYS if key in overrides}
    if not given:
        return
    if not (stored := getattr(config, "rope_parameters", None)):
        raise ConfigError(f"--hf-overrides sets {min(given)}, and this model has no rope. Drop it.")
    scaling = given.pop("rope_scaling", {})
    scaling = given.pop("rope_parameters", scaling)
    if not isinstance(scaling, Mapping | None):
        raise ConfigError("In --hf-overrides, rope_parameters must be a JSON object, or null.")
    changes = given | dict({"rope_type": "default"} if scaling is None else scaling)

    if layer_types := [key for key, value in stored.items() if isinstance(value, Mapping)]:
        if any(key not in layer_types or not isinstance(changes[key], Mapping) for key in changes):
            raise ConfigError(
                f"This model has a rope for each of {', '.join(layer_types)}. In --hf-overrides, "
                f'name one, as in {{"rope_parameters": {{"{min(layer_types)}": {{...}}}}}}.'
            )
        changed = {key: _changed_rope(stored[key], changes[key], in_section) for key in changes}
        config.rope_parameters = stored | changed
    else:
        config.rope_parameters = _changed_rope(stored, changes, in_section)
    for key in given.keys() & vars(config).keys():  # transformers prefers these to the parameters.
        setattr(config, key, given[key])
    config.standardize_rope_params()
    config.validate_rope()


def _changed_rope(
    stored: Mapping[str, Any], changes: Mapping[str, Any], in_section: bool
) -> dict[str, Any]:
    _check_positive(changes)
    kind = changes.get("rope_type", changes.get("type"))
    known = {*stored, *_KEPT_ROPE_KEYS, *_SCALING_KEYS, "rope_type", "type"}
    for key, value in changes.items():
        if key not in known:
            raise ConfigError(
                f"In --hf-overrides for the rope, {unknown_name_message(key, known)}."
            )
        if isinstance(value, str) and key not in ("rope_type", "type"):
            raise ConfigError(f"In --hf-overrides, {key} is the text {value!r}. Drop the quotes.")
        if key in _SCALING_KEYS and (kind or stored.get("rope_type")) == "default":
            raise ConfigError(
                f"In --hf-overrides, {key} has no effect on a rope that is not scaled. "
                "Give a rope_type too, such as yarn."
            )
    if kind is None:
        return {**stored, **changes}
    if not (in_section and kind == stored.get("rope_type")):
        stored = {key: stored[key] for key in _KEPT_ROPE_KEYS if key in stored}
    return {**stored, **changes, "rope_type": kind}


def _check_positive(overrides: Mapping[str, Any]) -> None:
    for key in _POSITIVE_KEYS:
        if isinstance(value := overrides.get(key), int | float) and not value > 0:
            raise ConfigError(f"In --hf-overrides, {key} is {value}. Give a number above 0.")
