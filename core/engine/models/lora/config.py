"""PEFT's adapter_config.json."""

import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine._errors import ModelError

logger = logging.getLogger(__name__)

CONFIG_FILE = "adapter_config.json"
MERGE_WITH_PEFT = "Merge it with peft's merge_and_unload(), and serve the result."

_NOT_IMPLEMENTED = {
    "use_dora": "DoRA",
    "use_qalora": "QALoRA",
    "use_bdlora": "BD-LoRA",
    "kasa_config": "KaSA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "lora_bias": "a bias in lora_B",
    "layer_replication": "repeated layers",
    "target_parameters": "LoRA on stacked experts or other bare parameters",
    "trainable_token_indices": "trainable tokens",
}
_NOT_MERGEABLE = {"alora_invocation_tokens": "activated LoRA (aLoRA)", "arrow_config": "Arrow"}
# These subtract the adapter's initial values from the base model's weights.
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
# They matter only in training, or the saved tensors already tell them.
_WITHOUT_EFFECT = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "ensure_weight_tying", "fan_in_fan_out", "lora_dropout", "task_type"),
    *("inference_mode", "auto_mapping", "peft_version", "qalora_group_size", "runtime_config"),
    *("megatron_config", "megatron_core", "loftq_config", "eva_config", "corda_config"),
    *("astra_config", "lora_ga_config"),
}
_READ = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("init_lora_weights", "base_model_name_or_path", "revision"),
}

_Patterns = tuple[tuple[re.Pattern[str], float], ...]


@dataclass(frozen=True, kw_only=True)
class AdapterConfig:
    base: str | None
    base_revision: str | None
    rank: float
    alpha: float
    rslora: bool
    rank_patterns: _Patterns
    alpha_patterns: _Patterns
    trained_modules: str | None
    """`modules_to_save` or `bias`, if that setting made full tensors trainable."""

    def rank_of(self, module: str) -> float:
        return _first_match(self.rank_patterns, module, self.rank)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = _first_match(self.alpha_patterns, module, self.alpha)
        return alpha / (math.sqrt(rank) if self.rslora else rank)


def parse_adapter_config(settings: Mapping[str, Any], adapter: str) -> AdapterConfig:
    """`adapter` names it in messages."""
    _check_implemented(settings, adapter)

    def wrong(key: str, wanted: str) -> ModelError:
        return ModelError(
            f"In the {CONFIG_FILE} of {adapter}, {key} must be {wanted}, "
            f"not {settings.get(key)!r:.100}. Fix the file."
        )

    def value(key: str, default: Any, wanted: str, *kinds: type) -> Any:
        found = settings.get(key, default)
        if type(found) not in kinds or (type(found) is float and not math.isfinite(found)):
            raise wrong(key, wanted)
        return found

    def patterns(key: str) -> _Patterns:
        wanted = "an object from regular expressions to numbers"
        given = value(key, None, wanted, dict, type(None)) or {}
        if not all(type(n) in (int, float) and math.isfinite(n) for n in given.values()):
            raise wrong(key, wanted)
        try:
            return tuple((re.compile(rf"(.*\.)?({key})$"), n) for key, n in given.items())
        except re.error:
            raise wrong(key, wanted) from None

    return AdapterConfig(
        base=value("base_model_name_or_path", None, "a name", str, type(None)),
        base_revision=value("revision", None, "a name", str, type(None)),
        rank=value("r", 8, "a number", int, float),
        alpha=value("lora_alpha", 8, "a number", int, float),
        rslora=bool(value("use_rslora", None, "true or false", bool, type(None))),
        rank_patterns=patterns("rank_pattern"),
        alpha_patterns=patterns("alpha_pattern"),
        trained_modules=next(
            (key for key in ("modules_to_save", "bias") if (settings.get(key) or "none") != "none"),
            None,
        ),
    )


def _check_implemented(settings: Mapping[str, Any], adapter: str) -> None:
    if (kind := settings.get("peft_type")) != "LORA":
        raise ModelError(
            f"The adapter {adapter} has the peft_type {kind!r:.40}, and only 'LORA' is "
            f"implemented. Fix its {CONFIG_FILE} if that is a mistake. Else: {MERGE_WITH_PEFT}"
        )
    for key, value in settings.items():
        if not value or key in _READ or key in _WITHOUT_EFFECT:
            continue
        name = _NOT_IMPLEMENTED.get(key) or _NOT_MERGEABLE.get(key)
        # PEFT names the settings of its variants so. Trainers add other keys, which it ignores.
        if name or key.startswith("use_") or key.endswith("_config"):
            raise ModelError(
                f"The adapter {adapter} uses {name or 'a variant of LoRA'} ({key:.60} in "
                f"{CONFIG_FILE}), which is not implemented. "
                + ("Use a plain LoRA adapter." if key in _NOT_MERGEABLE else MERGE_WITH_PEFT)
            )
        logger.warning("%.60r in the %s of %s is not a PEFT setting.", key, CONFIG_FILE, adapter)
    if (init := str(settings.get("init_lora_weights")).lower()).startswith(
        _INITS_THAT_CHANGE_THE_BASE
    ):
        raise ModelError(
            f"The adapter {adapter} has init_lora_weights = {init!r:.40}, which changes the base "
            "model's weights too and is not implemented. Save it as plain LoRA, with "
            "save_pretrained(path_initial_model_for_weight_conversion=...), or merge it with peft."
        )


def _first_match(patterns: _Patterns, module: str, default: float) -> float:
    return next((number for pattern, number in patterns if pattern.match(module)), default)
