"""Publishers' config.json files in their own spellings, cut down to a tiny size.

Sizes, windows, limits and multipliers are made small enough for a short prompt to show them.
Keys were compared with copies in public repositories: whole files for qwen3_5_moe, qwen3_next,
gpt_oss, deepseek_v3, glm4_moe (of GLM-4.5-Air), glm4_moe_lite, gemma4_unified and nemotron_h, and
excerpts for most others. Not confirmed: the `model_type` and `layer_types` of ministral, whose
first release was a plain Mistral, and the vision settings of Gemma 4 and Mistral 3.
"""

from support.models import BOS, EOS, VOCAB_SIZE

_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": 258,
}
_LLAMA_LIKE = _SIZES | {"hidden_act": "silu", "rms_norm_eps": 1e-5, "tie_word_embeddings": False}
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_YARN = {"factor": 32.0, "original_max_position_embeddings": 16, "beta_fast": 32, "beta_slow": 1}


def _config(model_type, architecture, base=_LLAMA_LIKE, /, **settings):
    return {"architectures": [architecture], "model_type": model_type} | base | settings


def _wrapped(model_type, architecture, text, vision, **settings):
    outer = {"text_config": text, "vision_config": vision}
    return _config(model_type, architecture, outer, **settings)


_GRANITE = _LLAMA_LIKE | {
    "attention_bias": False,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3,
    "logits_scaling": 2,
    "residual_multiplier": 0.44,
    "rope_scaling": None,
    "tie_word_embeddings": True,
}

_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 1,
    "num_position_embeddings": 4,
    "out_hidden_size": 64,
    "patch_size": 2,
    "deepstack_visual_indexes": [],
}
_QWEN_TEXT = _SIZES | {"hidden_act": "silu", "rms_norm_eps": 1e-6, "attention_bias": False}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
_QWEN3_VL = _QWEN_TEXT | {
    "head_dim": 32,
    "rope_theta": 5000000,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]},
}
_QWEN_HYBRID = _QWEN_TEXT | {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 16,
    "mlp_only_layers": [],
}
_QWEN3_5 = _QWEN_HYBRID | {
    "attn_output_gate": True,
    "layer_types": [_LINEAR, _FULL, _LINEAR],
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}

_SIGMOID_EXPERTS = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_experts_per_tok": 3,
    "num_nextn_predict_layers": 1,
    "routed_scaling_factor": 2.5,
}
_LATENT = {
    "attention_bias": False,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "topk_method": "noaux_tc",
}

_GEMMA4 = _SIZES | {
    "model_type": "gemma4_text",
    "attention_bias": False,
    "attention_k_eq_v": False,
    "final_logit_softcapping": 6.0,
    "global_head_dim": 32,
    "head_dim": 16,
    "hidden_activation": "gelu_pytorch_tanh",
    "layer_types": [_SLIDING, _FULL],
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        _FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        _SLIDING: {"rope_theta": 10000.0, "rope_type": "default"},
    },
    "sliding_window": 12,
    "tie_word_embeddings": True,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
_GEMMA4_LARGE = _GEMMA4 | {
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_GEMMA4_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "patch_size": 2,
    "position_embedding_size": 4,
}

_LFM2 = _SIZES | {
    "num_hidden_layers": 3,
    "conv_L_cache": 3,
    "conv_bias": False,
    "layer_types": ["conv", _FULL, "conv"],
    "norm_eps": 1e-5,
    "rope_theta": 1000000.0,
}

PUBLISHED = {
    # granite-3.3-2b-instruct
    "granite": _config("granite", "GraniteForCausalLM", _GRANITE, rope_theta=1e7, mlp_bias=False),
    # SmolLM3-3B
    "smollm3": _config(
        "smollm3",
        "SmolLM3ForCausalLM",
        layer_types=[_FULL, _FULL],
        no_rope_layer_interval=2,
        no_rope_layers=[1, 0],
        rms_norm_eps=1e-6,
        rope_scaling=None,
        rope_theta=5000000.0,
        sliding_window=None,
        tie_word_embeddings=True,
        use_sliding_window=False,
    ),
    # GLM-4-9B-0414
    "glm4": _config(
        "glm4",
        "Glm4ForCausalLM",
        attention_bias=True,
        head_dim=32,
        partial_rotary_factor=0.5,
        rope_theta=10000.0,
    ),
    # Ministral-8B-Instruct-2410
    "ministral": _config(
        "ministral",
        "MinistralForCausalLM",
        head_dim=16,
        layer_types=[_FULL, _SLIDING],
        rope_theta=1e8,
        sliding_window=12,
    ),
    # Olmo-3-7B-Instruct
    "olmo3": _config(
        "olmo3",
        "Olmo3ForCausalLM",
        attention_bias=False,
        layer_types=[_SLIDING, _FULL],
        rms_norm_eps=1e-6,
        rope_scaling=_YARN | {"rope_type": "yarn", "attention_factor": 1.2079441541679836},
        rope_theta=500000,
        sliding_window=12,
    ),
    # Ministral-3-3B-Instruct-2512
    "mistral3": _wrapped(
        "mistral3",
        "Mistral3ForConditionalGeneration",
        _LLAMA_LIKE
        | {
            "model_type": "ministral3",
            "head_dim": 32,
            "sliding_window": None,
            "tie_word_embeddings": True,
            "rope_parameters": _YARN
            | {"rope_type": "yarn", "type": "yarn", "rope_theta": 1000000.0}
            | {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
        {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "head_dim": 16}
        | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8, "patch_size": 2},
    ),
    # Qwen3-VL-2B-Instruct
    "qwen3_vl": _wrapped(
        "qwen3_vl",
        "Qwen3VLForConditionalGeneration",
        _QWEN3_VL | {"model_type": "qwen3_vl_text", "tie_word_embeddings": True},
        _QWEN_VISION | {"model_type": "qwen3_vl"},
        tie_word_embeddings=True,
    ),
    # Qwen3-VL-235B-A22B-Instruct
    "qwen3_vl_moe": _wrapped(
        "qwen3_vl_moe",
        "Qwen3VLMoeForConditionalGeneration",
        _QWEN3_VL
        | _QWEN_EXPERTS
        | {"model_type": "qwen3_vl_moe_text", "decoder_sparse_step": 1, "norm_topk_prob": True},
        _QWEN_VISION | {"model_type": "qwen3_vl_moe"},
        tie_word_embeddings=False,
    ),
    # Qwen3.5-0.8B
    "qwen3_5": _wrapped(
        "qwen3_5",
        "Qwen3_5ForConditionalGeneration",
        _QWEN3_5 | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
        _QWEN_VISION | {"model_type": "qwen3_5"},
        tie_word_embeddings=True,
    ),
    # Qwen3.5-122B-A10B
    "qwen3_5_moe": _wrapped(
        "qwen3_5_moe",
        "Qwen3_5MoeForConditionalGeneration",
        _QWEN3_5
        | _QWEN_EXPERTS
        | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 32},
        _QWEN_VISION | {"model_type": "qwen3_5_moe"},
        tie_word_embeddings=False,
    ),
    # Qwen3-Next-80B-A3B-Thinking
    "qwen3_next": _config(
        "qwen3_next",
        "Qwen3NextForCausalLM",
        _QWEN_HYBRID | _QWEN_EXPERTS,
        decoder_sparse_step=1,
        norm_topk_prob=True,
        partial_rotary_factor=0.25,
        rope_scaling=None,
        rope_theta=10000000,
        shared_expert_intermediate_size=32,
        tie_word_embeddings=False,
        use_sliding_window=False,
    ),
    # gpt-oss-20b, without its quantization_config
    "gpt_oss": _config(
        "gpt_oss",
        "GptOssForCausalLM",
        attention_bias=True,
        experts_per_token=2,
        head_dim=16,
        intermediate_size=64,
        layer_types=[_SLIDING, _FULL],
        num_experts_per_tok=2,
        num_local_experts=4,
        rope_scaling=_YARN | {"rope_type": "yarn", "truncate": False},
        rope_theta=150000,
        sliding_window=12,
        swiglu_limit=1.0,
    ),
    # DeepSeek-V3.1, without its quantization_config
    "deepseek_v3": _config(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        _LLAMA_LIKE | _SIGMOID_EXPERTS | _LATENT,
        moe_layer_freq=1,
        n_group=4,
        n_routed_experts=12,
        topk_group=2,
        rms_norm_eps=1e-6,
        rope_scaling=_YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0},
        rope_theta=10000,
        scoring_func="sigmoid",
        v_head_dim=16,
    ),
    # GLM-4.7-Flash
    "glm4_moe_lite": _config(
        "glm4_moe_lite",
        "Glm4MoeLiteForCausalLM",
        _LLAMA_LIKE | _SIGMOID_EXPERTS | _LATENT,
        partial_rotary_factor=1.0,
        rope_scaling=None,
        rope_theta=1000000,
        routed_scaling_factor=1.8,
        v_head_dim=32,
    ),
    # GLM-4.5
    "glm4_moe": _config(
        "glm4_moe",
        "Glm4MoeForCausalLM",
        _LLAMA_LIKE | _SIGMOID_EXPERTS,
        attention_bias=True,
        head_dim=32,
        partial_rotary_factor=0.5,
        rope_scaling=None,
        rope_theta=1000000,
        use_qk_norm=True,
    ),
    # MiniMax-M2, without its quantization_config
    "minimax_m2": _config(
        "minimax_m2",
        "MiniMaxM2ForCausalLM",
        attn_type_list=[1, 1],
        head_dim=32,
        intermediate_size=32,
        num_experts_per_tok=3,
        num_local_experts=8,
        qk_norm_type="per_layer",
        rms_norm_eps=1e-6,
        rope_theta=5000000,
        rotary_dim=16,
        scoring_func="sigmoid",
        shared_intermediate_size=0,
        sliding_window=None,
        use_mtp=True,
        use_qk_norm=True,
        use_routing_bias=True,
    ),
    # gemma-4-E2B-it, without its audio tower
    "gemma4": _wrapped(
        "gemma4",
        "Gemma4ForConditionalGeneration",
        _GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL] * 2, "num_kv_shared_layers": 2}
        | {
            "num_key_value_heads": 1,
            "hidden_size_per_layer_input": 32,
            "use_double_wide_mlp": True,
        },
        _GEMMA4_VISION,
        tie_word_embeddings=True,
    ),
    # gemma-4-26B-A4B-it
    "gemma4_moe": _wrapped(
        "gemma4",
        "Gemma4ForConditionalGeneration",
        _GEMMA4_LARGE
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3}
        | {"moe_intermediate_size": 32},
        _GEMMA4_VISION,
        tie_word_embeddings=True,
    ),
    # gemma-4-12B-it, without its vision and audio parts
    "gemma4_unified": _wrapped(
        "gemma4_unified",
        "Gemma4UnifiedForConditionalGeneration",
        _GEMMA4_LARGE
        | {"model_type": "gemma4_unified_text", "enable_moe_block": False, "num_experts": None}
        | {"num_kv_shared_layers": 0, "use_double_wide_mlp": False},
        None,
        tie_word_embeddings=True,
    ),
    # NVIDIA-Nemotron-3-Nano-30B-A3B-BF16, with an MLP layer as in Nemotron-H
    "nemotron_h": _config(
        "nemotron_h",
        "NemotronHForCausalLM",
        _SIZES,
        attention_bias=False,
        chunk_size=16,
        conv_kernel=4,
        expand=2,
        head_dim=16,
        hybrid_override_pattern="ME*-M",
        layer_norm_epsilon=1e-5,
        mamba_head_dim=16,
        mamba_hidden_act="silu",
        mamba_num_heads=8,
        mamba_proj_bias=False,
        mlp_bias=False,
        mlp_hidden_act="relu2",
        moe_intermediate_size=32,
        moe_shared_expert_intermediate_size=64,
        n_group=1,
        n_groups=4,
        n_routed_experts=8,
        n_shared_experts=1,
        norm_topk_prob=True,
        num_experts_per_tok=3,
        num_hidden_layers=5,
        partial_rotary_factor=1.0,
        rope_theta=10000,
        routed_scaling_factor=2.5,
        sliding_window=None,
        ssm_state_size=16,
        tie_word_embeddings=False,
        topk_group=1,
        use_bias=False,
        use_conv_bias=True,
    ),
    # granite-4.0-h-tiny
    "granitemoehybrid": _config(
        "granitemoehybrid",
        "GraniteMoeHybridForCausalLM",
        _GRANITE,
        intermediate_size=32,
        layer_types=["mamba", "attention", "mamba"],
        mamba_chunk_size=16,
        mamba_conv_bias=True,
        mamba_d_conv=4,
        mamba_d_head=16,
        mamba_d_state=16,
        mamba_expand=2,
        mamba_n_groups=1,
        mamba_n_heads=8,
        mamba_proj_bias=False,
        num_experts_per_tok=3,
        num_hidden_layers=3,
        num_local_experts=8,
        position_embedding_type="nope",
        rope_theta=10000,
        shared_intermediate_size=64,
    ),
    # LFM2.5-1.2B-Instruct
    "lfm2": _config(
        "lfm2",
        "Lfm2ForCausalLM",
        _LFM2,
        block_auto_adjust_ff_dim=True,
        block_ff_dim=128,
        block_ffn_dim_multiplier=1.0,
        block_multiple_of=32,
        intermediate_size=128,
        tie_embedding=True,
    ),
    # LFM2-8B-A1B
    "lfm2_moe": _config(
        "lfm2_moe",
        "Lfm2MoeForCausalLM",
        _LFM2,
        moe_intermediate_size=32,
        norm_topk_prob=True,
        num_dense_layers=1,
        num_experts=8,
        num_experts_per_tok=3,
        routed_scaling_factor=1.0,
        use_expert_bias=True,
    ),
}
