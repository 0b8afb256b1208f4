"""A tiny model of each family, with whatever sets that family apart turned on."""

from engine import SamplingParams

from support.models import save_tiny_model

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
    "mistral": {"sliding_window": 12},
    "qwen2": _SECOND_LAYER_SLIDES | rope("yarn", **_STRETCHED) | {"max_position_embeddings": 128},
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
    "mixtral": {"num_local_experts": 4, "sliding_window": 12},
    "opt": {"ffn_dim": 96},
    "gpt2": {"n_inner": 96},
}


def save_family(folder, model_type, **changes):
    return save_tiny_model(folder, model_type, **FAMILIES[model_type] | changes)
