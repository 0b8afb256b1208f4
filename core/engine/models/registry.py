"""From a model's configuration to its definition."""

import copy
from collections.abc import Callable
from typing import Any

from engine._errors import ModelError
from engine.models.checkpoints.repository import Repository
from engine.models.config import blaming_config
from engine.models.definition import Definition, refuse, stated_architectures
from engine.models.families import gpt_decoder, rotary_families

FAMILIES: dict[str, tuple[str, Callable[[Any, str], Definition]]] = {
    "llama": ("LlamaForCausalLM", rotary_families.llama),
    "mistral": ("MistralForCausalLM", rotary_families.mistral),
    "qwen2": ("Qwen2ForCausalLM", rotary_families.qwen2),
    "qwen3": ("Qwen3ForCausalLM", rotary_families.qwen3),
    "phi3": ("Phi3ForCausalLM", rotary_families.phi3),
    "gemma3_text": ("Gemma3ForCausalLM", rotary_families.gemma3),
    "gemma3": ("Gemma3ForConditionalGeneration", rotary_families.gemma3),
    "qwen3_moe": ("Qwen3MoeForCausalLM", rotary_families.qwen3_moe),
    "mixtral": ("MixtralForCausalLM", rotary_families.mixtral),
    "opt": ("OPTForCausalLM", gpt_decoder.opt),
    "gpt2": ("GPT2LMHeadModel", gpt_decoder.gpt2),
}
"""By `model_type`: transformers' name for the model, and what defines it."""


def define(config: Any, repository: Repository, trust_remote_code: bool = False) -> Definition:
    refuse(config, is_causal=True)
    if config.model_type not in FAMILIES:
        from engine.models.fallback.model import through_transformers  # It is slow to import.

        return through_transformers(config, repository, trust_remote_code)
    name, family = FAMILIES[config.model_type]
    # A model that was saved without its head is whole if the head is tied.
    headless = type(config).__name__.replace("Config", "Model")
    with blaming_config(repository.name):
        stated = stated_architectures(config) or [name]
        if not {name.lower(), headless.lower()} & {item.lower() for item in stated}:
            raise ModelError(
                f"The architecture of {repository.name} is {', '.join(stated)}, which is not "
                f"implemented. A model of the type {config.model_type} must be a {name}."
            )
        return family(copy.deepcopy(config), name)
