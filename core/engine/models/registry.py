"""From a model's configuration to its definition."""

import copy
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from engine._errors import ModelError
from engine.models.checkpoints.repository import Repository
from engine.models.config import config_errors
from engine.models.definition import Definition, require_settings, stated_architectures
from engine.models.families import (
    bert,
    deepseek,
    gemma,
    glm,
    gpt,
    gpt_oss,
    granite,
    lfm2,
    llama,
    minimax,
    mistral,
    nemotron,
    qwen,
    qwen_hybrid,
    vision,
)
from engine.models.layers.decoder import Decoder
from engine.models.pooling.conversion import Conversion, TokenId, plan_pooling, pools, with_pooler
from engine.models.pooling.heads import Head
from engine.models.pooling.pooler import Pooler
from engine.models.pooling.sentence_files import SentenceFiles

logger = logging.getLogger(__name__)

FAMILIES: dict[str, tuple[str, Callable[[Any, str], Definition]]] = {
    "deepseek_v3": ("DeepseekV3ForCausalLM", deepseek.deepseek_v3),
    "gemma3_text": ("Gemma3ForCausalLM", gemma.gemma3),
    "gemma4_text": ("Gemma4ForCausalLM", gemma.gemma4),
    "gemma4_unified_text": ("Gemma4UnifiedForCausalLM", gemma.gemma4),
    "glm4": ("Glm4ForCausalLM", glm.glm4),
    "glm4_moe": ("Glm4MoeForCausalLM", glm.glm4_moe),
    "glm4_moe_lite": ("Glm4MoeLiteForCausalLM", glm.glm4_moe_lite),
    "gpt2": ("GPT2LMHeadModel", gpt.gpt2),
    "gpt_oss": ("GptOssForCausalLM", gpt_oss.gpt_oss),
    "granite": ("GraniteForCausalLM", granite.granite),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM", granite.granitemoehybrid),
    "lfm2": ("Lfm2ForCausalLM", lfm2.lfm2),
    "lfm2_moe": ("Lfm2MoeForCausalLM", lfm2.lfm2_moe),
    "llama": ("LlamaForCausalLM", llama.llama),
    "minimax_m2": ("MiniMaxM2ForCausalLM", minimax.minimax_m2),
    "ministral": ("MinistralForCausalLM", mistral.mistral),
    "ministral3": ("Ministral3ForCausalLM", mistral.ministral3),
    "mistral": ("MistralForCausalLM", mistral.mistral),
    "mixtral": ("MixtralForCausalLM", mistral.mixtral),
    "nemotron_h": ("NemotronHForCausalLM", nemotron.nemotron_h),
    "olmo3": ("Olmo3ForCausalLM", llama.olmo3),
    "opt": ("OPTForCausalLM", gpt.opt),
    "phi3": ("Phi3ForCausalLM", llama.phi3),
    "qwen2": ("Qwen2ForCausalLM", qwen.qwen2),
    "qwen3": ("Qwen3ForCausalLM", qwen.qwen3),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", qwen_hybrid.qwen3_5_moe),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", qwen_hybrid.qwen3_5),
    "qwen3_moe": ("Qwen3MoeForCausalLM", qwen.qwen3_moe),
    "qwen3_next": ("Qwen3NextForCausalLM", qwen_hybrid.qwen3_next),
    "qwen3_vl_moe_text": ("Qwen3VLMoeTextModel", qwen.qwen3_vl_moe),
    "qwen3_vl_text": ("Qwen3VLTextModel", qwen.qwen3_vl),
    "smollm3": ("SmolLM3ForCausalLM", llama.smollm3),
}
"""By `model_type`: transformers' class name, and the function that defines the model."""

MULTIMODAL = {
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    "idefics3": "Idefics3ForConditionalGeneration",
    "mistral3": "Mistral3ForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
    "smolvlm": "SmolVLMForConditionalGeneration",
}
"""Multimodal models whose text path is just the family that their `text_config` names."""

ENCODERS = {
    "bert": "Bert",
    "camembert": "Camembert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
}
"""By `model_type`: the prefix of transformers' class names."""

_GENERATES = re.compile("(ForCausalLM|LMHeadModel|ForConditionalGeneration)$", re.IGNORECASE)
_TOWER_PREFIXES = (
    "audio_tower.",
    "connector.",
    "embed_audio.",
    "embed_vision.",
    "multi_modal_projector.",
    "vision_embedder.",
    "vision_model.",
    "vision_tower.",
    "visual.",
)
# The families of release 1.0. It ran the others on transformers' class with any settings, so they
# fall back to that class if the built-in definition refuses a setting.
_NO_FALLBACK = {
    *("gemma3", "gemma3_text", "gpt2", "llama", "mistral", "mixtral", "opt", "phi3"),
    *("qwen2", "qwen3", "qwen3_moe"),
}


def define(
    config: Any,
    repository: Repository,
    trust_remote_code: bool = False,
    overrides: Mapping[str, Any] | None = None,
    *,
    conversion: Conversion | None = None,
    sentence_files: SentenceFiles | None = None,
    token_id: TokenId = lambda token: None,
) -> Definition:
    """`overrides` are those that `config` was read with."""
    text = config.text_config if config.model_type in MULTIMODAL else config
    is_encoder = config.model_type in ENCODERS and not config.is_decoder
    if not is_encoder:
        require_settings(config, is_causal=True)
        require_settings(text, is_causal=True)
    conversion, files = conversion or Conversion(), sentence_files or SentenceFiles()
    if pools(config, is_encoder, _has_lm_head(config, text), conversion, files):
        if not is_encoder and text.model_type not in FAMILIES:
            raise ModelError(
                f"Pooling is not implemented for the model_type {text.model_type}. Use one of "
                f"{', '.join(ENCODERS)} or a decoder in docs/models.md."
            )
        what = "config.json or a sentence-transformers file" if files.modules else "config.json"
        with config_errors(repository.name, bool(overrides), what):
            head, pooler = plan_pooling(config, is_encoder, conversion, files, token_id)
            if is_encoder:
                definition = _encoder(config, repository.name, head, pooler, conversion)
            else:
                definition = _built_in(copy.deepcopy(config), repository.name, head)
            return with_pooler(definition, head, pooler, files)
    if text.model_type not in FAMILIES:
        return _on_transformers(config, repository, trust_remote_code, overrides)
    try:
        with config_errors(repository.name, overridden=bool(overrides)):
            return _built_in(copy.deepcopy(config), repository.name)
    except ModelError as refusal:
        if config.model_type in _NO_FALLBACK:
            raise
        try:
            definition = _on_transformers(config, repository, trust_remote_code, overrides)
        except ModelError:
            raise refusal from None
        logger.warning("The built-in definition cannot be used: %s", _cause(refusal))
        return definition


def _has_lm_head(config: Any, text: Any) -> bool:
    """A decoder that was saved as a base model, such as `Qwen3Model`, has one if it is tied."""
    names = stated_architectures(config)
    if not names or any(map(_GENERATES.search, names)):
        return True
    return text.model_type in FAMILIES and bool(getattr(config, "tie_word_embeddings", False))


def _encoder(
    config: Any, model: str, head: Head, pooler: Pooler, conversion: Conversion
) -> Definition:
    kinds = "Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification"
    stated = stated_architectures(config)
    if stated and not stated[0].endswith(kinds) and conversion.convert != "embed":
        raise ModelError(
            f"The architecture of {model} is {stated[0]}, whose head is not implemented. "
            "Use another model, or add --convert embed for the encoder without its head."
        )
    name = ENCODERS[config.model_type] + (kinds[-1] if head.labels else "Model")
    return bert.encoder(config, name, head.labels, takes_pairs=pooler.task == "classify")


def _built_in(config: Any, model: str, head: Head | None = None) -> Definition:
    wrapper = MULTIMODAL.get(config.model_type)
    text = config.text_config if wrapper else config
    text_name, family = FAMILIES[text.model_type]
    name = wrapper or text_name
    # A checkpoint of the base class, such as `Qwen3Model`, is complete if its head is tied.
    known = {name, text_name, type(config).__name__.replace("Config", "Model")}
    if text.model_type == "ministral":  # transformers' type for a Mistral with layer_types.
        known.add("MistralForCausalLM")
    if head:
        known.add(type(config).__name__.replace("Config", "ForSequenceClassification"))
    stated = stated_architectures(config) or [name]
    if not {item.lower() for item in known} & {item.lower() for item in stated}:
        raise ModelError(
            f"The architecture of {model} is {', '.join(stated)}, which is not "
            f"implemented. A model of the type {config.model_type} must be a {name}."
        )
    text.dtype = text.dtype or config.dtype
    text.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)
    definition = family(text, name)
    if wrapper and not head:
        definition = vision.with_tower(definition, config)
    if head and not head.token_ids and isinstance(definition, Decoder):
        definition = replace(definition, logit_scale=1.0, logit_softcap=None)
    if config.model_type not in _NO_FALLBACK:
        # Release 1.0 did not extend their default context for YaRN, and users size caches by it.
        definition = replace(definition, default_positions=text.max_position_embeddings)
    return replace(definition, unused=definition.unused + _TOWER_PREFIXES)


def _on_transformers(
    config: Any,
    repository: Repository,
    trust_remote_code: bool,
    overrides: Mapping[str, Any] | None,
) -> Definition:
    from engine.models.fallback.model import through_transformers  # It is slow to import.

    return through_transformers(config, repository, trust_remote_code, overrides)


def _cause(refusal: ModelError) -> str:
    """The message without its last sentence, which suggests a fix."""
    return str(refusal).rpartition(". ")[0] + "."
