"""A tiny model of each family, with what sets it apart turned on, and the check for them all."""

import copy
import json
import random
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from engine import LLM, SamplingParams
from engine._settings import Settings
from engine.models.checkpoints.repository import Repository
from engine.models.config import read_config
from engine.models.registry import define
from engine.platforms.host import this_host
from engine.platforms.selection import select_platform
from engine.runtime import engine
from engine.runtime.startup.planning import plan_worker

from support.models import (
    assert_matches,
    auto_class,
    byte_tokenizer,
    load_reference,
    save_tiny_model,
)
from support.published import PUBLISHED

# Longer than every window and every original rope length below, and than a block of 32.
PROMPT = "Past its window and its rope's length."
SCORED = SamplingParams(temperature=0, max_tokens=4, logprobs=1, prompt_logprobs=1, ignore_eos=True)


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **parameters}}


_STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 16}
_SECOND_LAYER_SLIDES = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}
_FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.5, 2.0, 4.0, 8.0]}

FAMILIES = {
    "llama": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_STRETCHED),
    "mistral": {"sliding_window": 20},
    "qwen2": _SECOND_LAYER_SLIDES | rope("yarn", **_STRETCHED),
    "qwen3": _SECOND_LAYER_SLIDES | {"head_dim": 32, "tie_word_embeddings": True},
    "phi3": rope("longrope", partial_rotary_factor=0.5, **_FACTORS)
    | {"original_max_position_embeddings": 16, "sliding_window": 20, "pad_token_id": None},
    "gemma3_text": {
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention"],
        "final_logit_softcapping": 5.0,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0},
        },
    },
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [1],
    },
    "mixtral": {"num_local_experts": 4, "sliding_window": 20},
    "opt": {"ffn_dim": 96},
    "gpt2": {"n_inner": 96},
    **PUBLISHED,
}


def save_family(folder, family, **changes):
    """`changes` go to the configuration of the text model."""
    if family not in PUBLISHED:
        return save_tiny_model(folder, family, **FAMILIES[family] | changes)
    return save_published(folder, published(family, **changes))


def published(family, **changes):
    settings = copy.deepcopy(PUBLISHED[family])
    settings.get("text_config", settings).update(changes)
    return settings


def save_published(folder, settings):
    """With this config.json as it is, and with the tensors as publishers store them."""
    config = AutoConfig.for_model(**copy.deepcopy(settings))
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    untied = {tensor.data_ptr(): (name, tensor) for name, tensor in model.state_dict().items()}
    for name, tensor in untied.values():
        if name.endswith("A_log"):
            tensor.uniform_(0.02, 0.3).log_()  # A state must outlast a chunk to be tested.
        elif name.endswith(("sinks", "dt_bias")):
            tensor.normal_()
        elif tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor) * 0.12)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    Path(folder, "config.json").write_text(json.dumps(settings))
    path = Path(folder, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(_as_published(tensors, settings), path, {"format": "pt"})
    return str(folder)


def _as_published(tensors, settings):
    """What the published files have, and transformers does not save."""
    kind, text = settings["model_type"], settings.get("text_config", settings)
    passed_over = []
    if kind.startswith(("qwen3_5", "qwen3_next", "nemotron_h")):
        passed_over = ["mtp.fc.weight"]
    elif text.get("num_nextn_predict_layers"):
        passed_over = [f"model.layers.{text['num_hidden_layers']}.eh_proj.weight"]
    elif text.get("num_kv_shared_layers"):
        last = f"model.language_model.layers.{text['num_hidden_layers'] - 1}.self_attn"
        passed_over = [f"{last}.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")]
    for name, tensor in tensors.items():
        stack = kind == "qwen3_vl_moe" and ".experts." in name
        if stack and tensor.shape[2 if "gate_up" in name else 1] == text["hidden_size"]:
            tensors[name] = tensor.mT.contiguous()
    return tensors | {name: torch.ones(2, 2) for name in passed_over}


@cache
def _selected(platform, simulate):
    return select_platform(this_host(), platform, simulate)


def definition_of(model):
    repository = Repository(str(model))
    return define(read_config(repository), repository)


def plan(model, platform, simulate=False, **settings):
    """What a worker would be given. It raises what a start would, and reads no weight."""
    selection = _selected(platform, True) if simulate else select_platform(this_host(), platform)
    settings = Settings(model=str(model), simulate=simulate, **settings)
    return plan_worker(settings, selection, definition_of(model))


def check_family(model, platform, tolerance=0.01, **settings):
    """Compares with transformers: ragged, chunked, on a prefix hit and after preemption.

    `settings` are keywords of `LLM`. It takes one start, and about thirty steps.
    """
    settings = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 24} | settings
    block_size = plan(model, platform, **settings | {"max_model_len": 96}).capabilities.block_size
    unit = max(block_size, 32)
    blocks = 3 * unit // block_size
    greedy = SamplingParams(temperature=0, max_tokens=4, logprobs=2, ignore_eos=True)

    def prompts(*lengths):
        return [{"prompt_token_ids": draw.choices(range(256), k=length)} for length in lengths]

    def room_for_one_request(*arguments, **keywords):
        return replace(plan_cache(*arguments, **keywords), num_blocks=1 + blocks)

    draw, plan_cache = random.Random(0), engine.plan_cache
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "plan_cache", room_for_one_request)
        llm = LLM(model, platform=platform, max_model_len=3 * unit, **settings)
    with llm:
        results = llm.generate(prompts(17, 33), SCORED, use_tqdm=False)
        (turn,) = llm.generate(prompts(2 * unit + 5), greedy, use_tqdm=False)
        follow_up = [*turn.prompt_token_ids, *turn.outputs[0].token_ids, 7, 8, 9]
        (hit,) = llm.generate({"prompt_token_ids": follow_up}, greedy, use_tqdm=False)
        assert hit.num_cached_tokens >= unit
        # Their prompts fill the cache. Their answers need more, before a window of 20 frees any.
        longer = replace(greedy, max_tokens=10)
        crowd = llm.generate(prompts(*[unit - 6] * 3), longer, use_tqdm=False)
        assert llm._engine.loop.scheduler.preemptions > 0
    reference = load_reference(model)
    for result in [*results, turn, hit, *crowd]:
        assert_matches(reference, result, tolerance)
