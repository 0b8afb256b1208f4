"""Whether a model generates or pools, and how: from the flags, or else from its files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from engine._errors import ConfigError, ModelError
from engine._settings import unknown_name_message
from engine.contract import Feature
from engine.models.definition import (
    Definition,
    not_implemented,
    require_settings,
    stated_architectures,
)
from engine.models.pooling import sentence_modules
from engine.models.pooling.heads import Head
from engine.models.pooling.pooler import Difference, Function, Mode, Pooler
from engine.models.pooling.sentence_files import SentenceFiles

TokenId = Callable[[str], int | None]
_CLASSIFIER = "ForSequenceClassification"
_MODES: dict[str, Mode] = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean"}
_TYPE_KEYS = ("pooling_type", "seq_pooling_type")
_ACTIVATION_KEYS = ("use_activation", "normalize", "activation", "softmax")
_BY_PROBLEM: dict[object, Function] = {
    "regression": "identity",
    "multi_label_classification": "sigmoid",
}


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """The values of --runner, --convert and --pooler-config, which mean what they do in vLLM."""

    runner: str = "auto"
    convert: str = "auto"
    pooler_config: Mapping[str, Any] | None = None


def pools(
    config: Any, is_encoder: bool, has_lm_head: bool, conversion: Conversion, files: SentenceFiles
) -> bool:
    asked = conversion.convert in ("embed", "classify")
    if conversion.runner == "generate":
        if asked or conversion.pooler_config or is_encoder:
            cause = "an encoder" if is_encoder else "--convert and --pooler-config"
            raise ConfigError(f"--runner generate does not go with {cause}. Drop it.")
        return False
    only_pools = is_encoder or _is_classifier(config)
    has_modules = bool(files.modules or files.failure)
    needs_conversion = not (only_pools or has_modules) and has_lm_head
    if conversion.runner == "pooling" and conversion.convert == "none" and needs_conversion:
        raise ConfigError("This model pools only if it is converted. Drop --convert none.")
    # Release 1.0 generated from any decoder with a head, so a modules.json alone does not decide.
    by_default = only_pools or (has_modules and not has_lm_head)
    pooling = by_default or asked or conversion.runner == "pooling"
    if conversion.pooler_config and not pooling:
        raise ConfigError("--pooler-config is for a model that pools. Add --runner pooling.")
    if pooling and files.failure:
        raise ModelError(files.failure)
    return pooling


def plan_pooling(
    config: Any, is_encoder: bool, conversion: Conversion, files: SentenceFiles, token_id: TokenId
) -> tuple[Head, Pooler]:
    options = _checked(conversion.pooler_config or {})
    modes = next(((_MODES[options[key]],) for key in _TYPE_KEYS if key in options), None)
    head, pooler = _plan(config, is_encoder, conversion.convert, files, token_id, modes)
    if conversion.convert == "classify" and pooler.task != "classify":
        raise ConfigError(
            "--convert classify needs a model that was trained to classify, or "
            "classifier_from_token in --hf-overrides. Drop it, or add that."
        )
    if pooler.task == "classify":
        pooler = _as_classifier(pooler, config, files)
    if head == Head():  # OPT may project its last hidden states to a smaller size.
        require_settings(config, word_embed_proj_dim=config.get_text_config().hidden_size)
    if is_encoder and head.token_ids:
        raise not_implemented("an encoder's logits as its scores")
    if modes and modes != pooler.modes:
        raise ConfigError("A classifier's pooling_type is fixed. Drop it from --pooler-config.")
    return head, _configured(replace(pooler, bidirectional=is_encoder), options)


def with_pooler(
    definition: Definition, head: Head, pooler: Pooler, files: SentenceFiles
) -> Definition:
    spec = definition.spec
    if not all(isinstance(item, int) and 0 <= item < spec.vocab_size for item in head.token_ids):
        raise ValueError(f"it scores by the tokens {head.token_ids}, which the model lacks")
    if pooler.bidirectional and Feature.ROPE_POSITIONS in spec.requires:
        pooler = replace(pooler, second_segment_at=definition.max_positions)
    limit = sentence_modules.length_limit(files) or definition.max_positions
    return replace(
        definition,
        spec=replace(
            spec,
            output_size=head.labels or len(head.token_ids) or spec.hidden_size,
            requires=spec.requires | {Feature.POOLING},
        ),
        default_positions=min(limit, definition.default_positions or definition.max_positions),
        pooler=pooler,
        head=head,
    )


def _plan(
    config: Any,
    is_encoder: bool,
    convert: str,
    files: SentenceFiles,
    token_id: TokenId,
    modes: tuple[Mode, ...] | None,
) -> tuple[Head, Pooler]:
    own: tuple[Mode, ...] = ("cls",) if is_encoder else ("lasttoken",)
    width = config.get_text_config().hidden_size
    if convert != "embed" and getattr(config, "classifier_from_token", None):
        return _from_tokens(config, token_id)
    task = sentence_modules.transformer_task(files) if files.modules else None
    if convert == "embed" and files.model.get("model_type") == "CrossEncoder":
        task = None
    if task == "feature-extraction":
        head, pooler = Head(), sentence_modules.pooled(files, width, modes)
    elif task == "text-generation":
        head, modules = sentence_modules.logit_score(files)
        pooler = Pooler(task="classify", size=1, modes=own, modules=modules)
    elif task or (convert != "embed" and _is_classifier(config)):
        if others := files.modules[1:]:
            raise not_implemented(f"{others[0].kind} after a classifier, in modules.json")
        head = Head(labels=config.num_labels)
        padding = None if is_encoder else getattr(config.get_text_config(), "pad_token_id", None)
        labels = tuple(str(config.id2label[index]) for index in range(head.labels))
        pooler = Pooler(task="classify", size=head.labels, modes=own, labels=labels, pad_id=padding)
    else:
        head = Head()
        pooler = Pooler(task="embed", size=width, modes=modes or own, activation="normalize")
    return head, sentence_modules.with_text_settings(pooler, files) if task else pooler


def _from_tokens(config: Any, token_id: TokenId) -> tuple[Head, Pooler]:
    """A language model as a classifier, whose logits are those of a few tokens."""
    tokens, method = config.classifier_from_token, getattr(config, "method", None)
    if getattr(config, "is_original_qwen3_reranker", False):
        method = "from_2_way_softmax"
    is_list = isinstance(tokens, list) and all(isinstance(token, str) for token in tokens)
    two_way = method == "from_2_way_softmax"
    if not is_list or not (len(tokens) == 2 if two_way else method == "no_post_processing"):
        raise ConfigError(
            'classifier_from_token takes two tokens, such as ["no", "yes"], with "method": '
            '"from_2_way_softmax", or any tokens with "no_post_processing". Fix --hf-overrides.'
        )
    ids = []
    for token in tokens:
        if (found := token_id(token)) is None:
            raise ConfigError(
                f"classifier_from_token has {token!r}, which is not one token of this model. "
                "Spell it as tokenizer.json does."
            )
        ids.append(found)
    labels = tuple(tokens[1:] if two_way else tokens)
    return Head(token_ids=tuple(ids)), Pooler(
        task="classify",
        size=len(labels),
        modes=("lasttoken",),
        modules=(Difference(),) if two_way else (),
        labels=labels,
        text_format="joined",
    )


def _as_classifier(pooler: Pooler, config: Any, files: SentenceFiles) -> Pooler:
    stated = (
        files.model.get("activation_fn")
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    usual = _BY_PROBLEM.get(config.problem_type, "sigmoid" if pooler.size == 1 else "softmax")
    return replace(
        pooler,
        activation=sentence_modules.function_named(stated) if stated else usual,
        labels=pooler.labels or tuple(f"LABEL_{index}" for index in range(pooler.size)),
    )


def _is_classifier(config: Any) -> bool:
    return any(name.endswith(_CLASSIFIER) for name in stated_architectures(config))


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    options = {key: value for key, value in options.items() if value is not None}
    known = (*_TYPE_KEYS, *_ACTIVATION_KEYS, "dimensions")
    for key, value in options.items():
        if key not in known:
            raise ConfigError(f"In --pooler-config, {unknown_name_message(key, known)}.")
        if key in _TYPE_KEYS:
            valid, remedy = str(value) in _MODES, f"one of {', '.join(_MODES)}"
        elif key == "dimensions":
            valid, remedy = type(value) is int and value > 0, "a positive integer"
        else:
            valid, remedy = isinstance(value, bool), "true or false"
        if not valid:
            raise ConfigError(f"In --pooler-config, {key} cannot be {value!r}. Give {remedy}.")
    return options


def _configured(pooler: Pooler, options: Mapping[str, Any]) -> Pooler:
    if (dimensions := options.get("dimensions")) is not None:
        if pooler.task != "embed" or dimensions > pooler.size:
            raise ConfigError(
                f"In --pooler-config, dimensions is for embeddings, and at most {pooler.size}. "
                "Lower it, or drop it."
            )
        pooler = replace(pooler, dimensions=dimensions)
    wanted = next((options[key] for key in _ACTIVATION_KEYS if key in options), None)
    return pooler if wanted is None else replace(pooler, activated=wanted)
