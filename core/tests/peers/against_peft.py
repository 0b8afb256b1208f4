"""Adapters that PEFT made and saved, against PEFT's own results with them."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from engine import LLM, LoRARequest

from support.families import PROMPT, SCORED, save_family
from support.models import assert_matches, load_reference, save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SETTINGS = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 4}
SERVED = [
    {"target_modules": "all-linear", "r": 8, "lora_alpha": 16},
    {"target_modules": ["q_proj", "v_proj", "lm_head"], "r": 16, "use_rslora": True},
    {
        "target_modules": ["k_proj", "o_proj", "up_proj", "down_proj"],
        "layers_to_transform": [1],
        "rank_pattern": {"k_proj": 3, r"^model\.layers\.1\.mlp\.up_proj": 12},
        "alpha_pattern": {"mlp.*": 20},
    },
]


def trained(model, folder, **settings):
    """Saves an adapter with random weights, and returns it as PEFT loads it from those files."""
    adapted = get_peft_model(load_reference(model), LoraConfig(**settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.04
    adapted.save_pretrained(folder)
    return PeftModel.from_pretrained(load_reference(model), folder)


def check_served(model, folder, configs, **settings):
    references = [trained(model, folder / str(n), **config) for n, config in enumerate(configs, 1)]
    adapters = [LoRARequest(str(n), n, str(folder / str(n))) for n in range(1, len(configs) + 1)]
    with LLM(model, enable_lora=True, max_loras=3, **SETTINGS, **settings) as llm:
        results = llm.generate(
            [PROMPT] * (len(adapters) + 1), SCORED, lora_request=[*adapters, None]
        )
    for reference, result in zip([*references, load_reference(model)], results, strict=True):
        assert_matches(reference, result)
    assert len({result.outputs[0].cumulative_logprob for result in results}) == len(results)


@pytest.mark.parametrize("platform", ["cpu", "native"])
def test_three_adapters_and_the_base_in_one_batch(tmp_path, platform):
    pytest.importorskip("engine_native" if platform == "native" else "engine")
    model = save_tiny_model(tmp_path / "base", tie_word_embeddings=True)
    check_served(model, tmp_path, SERVED, platform=platform)


@pytest.mark.parametrize("family", ["gpt2", "mistral3", "qwen3_5"])
def test_conv1d_and_the_names_within_a_multimodal_model(tmp_path, family):
    model = save_family(tmp_path / "base", family)
    check_served(model, tmp_path, SERVED[:1], platform="cpu", language_model_only=True)


@pytest.mark.parametrize(
    "settings",
    [
        SERVED[1],
        {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["norm", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "bias": "all"},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_a_merged_adapter_over_tied_embeddings(tmp_path, settings):
    model = save_tiny_model(tmp_path / "base", "qwen2", tie_word_embeddings=True)
    reference = trained(model, tmp_path / "adapter", **settings)
    with LLM(str(tmp_path / "adapter"), platform="cpu", **SETTINGS) as llm:
        assert_matches(reference, llm.generate(PROMPT, SCORED)[0])
