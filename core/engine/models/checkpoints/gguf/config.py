"""Rebuilds config.json and generation_config.json from a GGUF file's metadata."""

from collections.abc import Callable
from typing import Any

from gguf import TokenType

from engine._errors import ModelError
from engine.models.checkpoints.gguf.blocks import FLOAT_TYPES
from engine.models.checkpoints.gguf.header import Header
from engine.models.checkpoints.gguf.model_file import ModelFile

Config = dict[str, Any]

# Keys that change the results, each with its one value that is implemented.
_NEUTRAL = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.rope_pattern": None,
    "attention.scale": 0,
    "attention.temperature_scale": 0,
    "attn_logit_softcapping": 0,
    "embedding_scale": 1,
    "expert_weights_scale": 1,
    "logit_scale": 1,
    "pooling_type": 0,
    "residual_scale": 1,
    "rope.global.freq_base": None,  # Ollama's own Gemma 3, which differs in other keys too.
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}
_MINISTRAL3_KEYS = ("attention.temperature_scale", "rope.scaling.yarn_log_multiplier")
# The converter keeps only one EOS token, so llama.cpp recognizes the others by name.
_END_TOKENS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>"),
    *("<end_of_turn>", "<eos>", "<|end|>", "<|return|>", "<|call|>"),
}
# Some files have these as ordinary text. A chat would then be tokenized wrongly, and never end.
_TURN_MARKERS = {"<start_of_turn>", "<end_of_turn>", "<|im_start|>", "<|im_end|>", "<|eot_id|>"}
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def model_config(file: ModelFile) -> Config:
    implemented = _MINISTRAL3_KEYS if _is_ministral3(file) else ()
    for key, neutral in _NEUTRAL.items():
        if key not in implemented and (value := file.get(key, neutral)) != neutral:
            raise _not_implemented(file, f"{key} = {value!r:.40}")
    if hadamard := [key for key in file.header if "hadamard" in key]:
        raise _not_implemented(file, hadamard[0][:80])
    return _FAMILIES[file.architecture](file, _decoder(file))


def generation_config(file: ModelFile) -> Config:
    header = file.header
    names = _END_TOKENS - ({"<|end|>"} if file.architecture == "gpt-oss" else set())
    tokens, types = tokens_and_types(header)
    end_ids = [header.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    end_ids += [
        index
        for index, (token, type) in enumerate(zip(tokens, types, strict=True))
        if token in names and type != TokenType.NORMAL
    ]
    config: Config = {"eos_token_id": sorted({item for item in end_ids if isinstance(item, int)})}
    for name, key in _SAMPLING_KEYS.items():
        if isinstance(value := header.get(f"general.sampling.{key}"), int | float):
            config[name] = round(value, 6)  # It went through float32.
    return config


def tokens_and_types(header: Header) -> tuple[list[str], list[int]]:
    tokens, types = (header.get(f"tokenizer.ggml.{key}", []) for key in ("tokens", "token_type"))
    if not isinstance(tokens, list) or not isinstance(types, list):
        raise header.damaged("its vocabulary is not a list")
    types = types or [TokenType.NORMAL] * len(tokens)
    if len(types) != len(tokens):
        raise header.damaged("its vocabulary does not have one type for each token")
    return tokens, [
        TokenType.CONTROL if token in _TURN_MARKERS else type
        for token, type in zip(tokens, types, strict=True)
    ]


def _decoder(file: ModelFile) -> Config:
    """The settings that all architectures share."""
    width, heads = file.size("embedding_length"), file.size("attention.head_count")
    head_size = file.size("attention.key_length", width // heads)
    # `block_count` includes the multi-token prediction layers, which come last.
    layers = file.size("block_count")
    layers -= file.size("nextn_predict_layers") if file.get("nextn_predict_layers") else 0
    # Checked now, since these sizes are used to allocate before any tensor is read.
    outputs = {item.shape for name, item in file.tensors.items() if "attn_output.weight" in name}
    if not 0 < layers < len(file.tensors) or outputs != {(width, heads * head_size)}:
        raise file.header.damaged("its numbers of layers and heads do not fit its tensors")
    if (rotary_dim := file.size("rope.dimension_count", head_size)) > head_size:
        raise file.header.damaged(f"its rope.dimension_count is {rotary_dim}")
    types = {tensor.type.name for tensor in file.tensors.values()}
    narrowest = min(types, key=["BF16", "F16", "F32"].index) if types <= set(FLOAT_TYPES) else None
    return {
        "vocab_size": file.tensor("token_embd.weight").shape[0],
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": file.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": file.size("context_length"),
        "rms_norm_eps": file.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(file, rotary_dim)
        | ({"partial_rotary_factor": rotary_dim / head_size} if rotary_dim < head_size else {}),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        # A quantized file does not say what it was made from. bfloat16 cannot overflow.
        "dtype": FLOAT_TYPES[narrowest or "BF16"],
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _rope(file: ModelFile, rotary_dim: int) -> Config:
    rope: Config = {"rope_type": "default", "rope_theta": file.number("rope.freq_base", 1e4)}
    context, kind = file.size("context_length"), file.get("rope.scaling.type", "linear")
    factor = file.get("rope.scaling.factor") or file.get("rope.scale_linear") or 1.0
    original = file.size("rope.scaling.original_context_length", context)
    if "rope_factors_long.weight" in file.tensors:
        short, long = "rope_factors_short.weight", "rope_factors_long.weight"
    elif "rope_freqs.weight" in file.tensors:
        # Llama 3's scaling is stored as its result, a divisor for each frequency. That is what
        # LongRoPE has, given one set of factors for every length.
        short, long, original = "rope_freqs.weight", "rope_freqs.weight", context
    elif kind == "none" or (kind in ("linear", "yarn") and factor == 1):
        return rope
    elif kind == "linear":
        return rope | {"rope_type": "linear", "factor": factor}
    elif kind == "yarn" and file.get("rope.scaling.attn_factor", 1) == 1:
        return rope | _yarn(file, factor, original)
    else:
        raise _not_implemented(file, f"a kind of {kind!r:.40} rope scaling")
    if factor != 1:
        raise _not_implemented(file, f"rope.scaling.factor beside {long}")
    return rope | {
        "rope_type": "longrope",
        "short_factor": file.vector(short, rotary_dim // 2),
        "long_factor": file.vector(long, rotary_dim // 2),
        "original_max_position_embeddings": original,
        "factor": context / original,
        "attention_factor": file.number("rope.scaling.attn_factor", 1.0),
    }


def _yarn(file: ModelFile, factor: float, original: int) -> Config:
    keys = {"attention_factor": "attn_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}
    given = {name: file.get(f"rope.scaling.yarn_{key}") for name, key in keys.items()}
    # The key also takes DeepSeek's `attn_factor`, which transformers and llama.cpp pass over.
    if file.number("rope.scaling.yarn_attn_factor", 1.0) < 1:
        del given["attention_factor"]
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        # Most files are older than this key.
        "truncate": file.get("rope.scaling.yarn_truncate", file.architecture != "gpt-oss"),
        **{name: value for name, value in given.items() if value is not None},
    }


def _mlp(file: ModelFile) -> Config:
    return {"intermediate_size": file.size("feed_forward_length")}


def _biases(file: ModelFile) -> Config:
    return {"attention_bias": "blk.0.attn_output.bias" in file.tensors}


def _experts(file: ModelFile, count_name: str) -> Config:
    count, chosen = file.size("expert_count"), file.size("expert_used_count")
    routers = {item.shape[0] for name, item in file.tensors.items() if "gate_inp.weight" in name}
    if routers != {count} or chosen > count:
        raise file.header.damaged("its numbers of experts do not fit its tensors")
    return {count_name: count, "num_experts_per_tok": chosen}


def _windows(file: ModelFile, config: Config, period: int) -> Config:
    """Unless the file says otherwise, every `period`th layer has full attention."""
    layers = range(config["num_hidden_layers"])
    if not file.get("attention.sliding_window"):
        return {"layer_types": ["full_attention" for _ in layers]}
    if not isinstance(slides := file.get("attention.sliding_window_pattern"), list):
        period = file.size("attention.sliding_window_pattern", period)
        slides = [(index + 1) % period for index in layers]
    return {
        "sliding_window": file.size("attention.sliding_window"),
        "layer_types": ["sliding_attention" if item else "full_attention" for item in slides],
    }


def _llama(file: ModelFile, config: Config) -> Config:
    """Mistral and Mixtral are stored under this name too."""
    if file.get("expert_count"):
        return config | _mlp(file) | _experts(file, "num_local_experts") | {"model_type": "mixtral"}
    if config["hidden_size"] % config["num_attention_heads"]:  # Llama's class refuses that.
        return config | _mlp(file) | {"model_type": "mistral", "sliding_window": None}
    mlp_bias = "blk.0.ffn_down.bias" in file.tensors
    return config | _mlp(file) | _biases(file) | {"model_type": "llama", "mlp_bias": mlp_bias}


def _is_ministral3(file: ModelFile) -> bool:
    return file.architecture == "mistral3" and file.get("rope.scaling.type") == "yarn"


def _mistral3(file: ModelFile, config: Config) -> Config:
    """Ministral 3 and Devstral 2. Recent files of Mistral Small 3 have this name too."""
    if not _is_ministral3(file):
        return _llama(file, config)
    beta, weight = (file.number(key) if file.get(key) else 0.0 for key in _MINISTRAL3_KEYS)
    rope = config["rope_parameters"] | {
        "original_max_position_embeddings": file.size("rope.scaling.original_context_length"),
        "llama_4_scaling_beta": beta,
        "mscale": 1.0,
        "mscale_all_dim": weight,
    }
    return config | _mlp(file) | {"model_type": "ministral3", "rope_parameters": rope}


def _qwen2(file: ModelFile, config: Config) -> Config:
    return config | _mlp(file) | {"model_type": "qwen2"}


def _qwen3(file: ModelFile, config: Config) -> Config:
    return config | _mlp(file) | _biases(file) | {"model_type": "qwen3"}


def _qwen3_moe(file: ModelFile, config: Config) -> Config:
    return {
        **config | _biases(file) | _experts(file, "num_experts"),
        "model_type": "qwen3_moe",
        "moe_intermediate_size": file.size("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _qwen3_5(file: ModelFile, config: Config) -> Config:
    layers, period = range(config["num_hidden_layers"]), file.size("full_attention_interval", 4)
    if not isinstance(recurrent := file.get("attention.recurrent_layers"), list):
        recurrent = [(index + 1) % period for index in layers]
    key_heads, value_heads = file.size("ssm.group_count"), file.size("ssm.time_step_rank")
    if value_heads % key_heads or file.size("ssm.inner_size") % value_heads:
        raise file.header.damaged("its numbers of recurrent heads do not divide")
    kinds = ["linear_attention" if item else "full_attention" for item in recurrent[: len(layers)]]
    config = config | {
        "layer_types": kinds,
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
        "linear_key_head_dim": file.size("ssm.state_size"),
        "linear_value_head_dim": file.size("ssm.inner_size") // value_heads,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"],
    }
    if file.architecture == "qwen35":
        return config | _mlp(file) | {"model_type": "qwen3_5_text"}
    return {
        **config | _experts(file, "num_experts"),
        "model_type": "qwen3_5_moe_text",
        "moe_intermediate_size": file.size("expert_feed_forward_length"),
        "shared_expert_intermediate_size": file.size("expert_shared_feed_forward_length"),
    }


def _gemma3(file: ModelFile, config: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": file.number("rope.freq_base_swa", 1e4)}
    # No key holds this. llama.cpp, too, knows the one size that differs, 27B, by its depth.
    is_largest = config["num_hidden_layers"] == 62
    scalar = config["hidden_size"] // config["num_attention_heads"]
    return {
        **config | _mlp(file) | _windows(file, config, 6),
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": scalar if is_largest else config["head_dim"],
        "final_logit_softcapping": file.get("final_logit_softcapping") or None,
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": local,
        },
    }


def _phi3(file: ModelFile, config: Config) -> Config:
    context = config["max_position_embeddings"]
    original = file.size("rope.scaling.original_context_length", context)
    return {
        **config | _mlp(file),
        "model_type": "phi3",
        "sliding_window": file.get("attention.sliding_window") or None,
        "original_max_position_embeddings": original,
    }


def _gpt_oss(file: ModelFile, config: Config) -> Config:
    return {
        **config | _experts(file, "num_local_experts") | _windows(file, config, 2),
        "model_type": "gpt_oss",
        "intermediate_size": file.size("expert_feed_forward_length"),
    }


def _not_implemented(file: ModelFile, setting: str) -> ModelError:
    return ModelError(
        f"{file.header.name} has {setting}, which changes its results and is not implemented. "
        "Use another model."
    )


_FAMILIES: dict[str, Callable[[ModelFile, Config], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt-oss": _gpt_oss,
}
