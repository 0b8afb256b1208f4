"""The tiny models that the tools start from. They are wide enough for K-quants and FP8 blocks."""

import torch

from support.models import load_reference, save_tiny_model

# Longer than every window and every original rope length below.
TOKEN_IDS = [(37 * index + 11) % 256 for index in range(40)]


def _rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **parameters}}


_STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_DELTA_NET = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    **_rope("default", partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True),
}
ORIGINALS = {
    "llama": _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_STRETCHED),
    "mistral": {"head_dim": 128, "sliding_window": None},
    "ministral3": {
        **_rope("yarn", mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5, **_STRETCHED),
        "head_dim": 64,
        "max_position_embeddings": 128,
    },
    "mixtral": {"num_local_experts": 4},
    "qwen2": _rope("yarn", **_STRETCHED) | {"max_position_embeddings": 128},
    "qwen3": {"head_dim": 128, "tie_word_embeddings": True},
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 256},
    "gemma3_text": {
        "num_hidden_layers": 6,
        "head_dim": 64,
        "query_pre_attn_scalar": 64,
        "sliding_window": 12,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0},
        },
    },
    "phi3": {
        **_rope(
            "longrope",
            partial_rotary_factor=0.25,
            short_factor=[1 + index / 10 for index in range(8)],
            long_factor=[1.5 + index for index in range(8)],
        ),
        "original_max_position_embeddings": 16,
        "sliding_window": 20,
        "pad_token_id": None,
    },
    "gpt_oss": {
        **_rope("yarn", truncate=False, beta_fast=32.0, beta_slow=1.0, **_STRETCHED),
        "max_position_embeddings": 128,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 12,
    },
}


def original(folder, model_type):
    """Saved in `folder`, with weights that bfloat16 holds: some tools pass them through it."""
    sizes = {"vocab_size": 258, "hidden_size": 256, "intermediate_size": 256}
    save_tiny_model(folder, model_type, **sizes | ORIGINALS[model_type])
    model = load_reference(folder).requires_grad_(False)
    for parameter in model.parameters():
        # At this width, larger matrices would make attention all or nothing.
        parameter.data = (parameter / (2 if parameter.ndim > 1 else 1)).bfloat16().float()
    model.save_pretrained(folder)
    return model


def record(model, checkpoint):
    """Leaves the model's logprobs beside the checkpoint."""
    with torch.no_grad():
        logits = model.eval()(torch.tensor([TOKEN_IDS]), use_cache=False).logits[0]
    torch.save(logits.float().log_softmax(-1), f"{checkpoint}.pt")
