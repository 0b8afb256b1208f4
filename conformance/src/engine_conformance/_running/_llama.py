"""A tiny random Llama checkpoint, and its logprobs by the reference."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from engine.contract import LayerSpec
from engine_conformance._running._reference import Array, ReferenceOps, attention, log_softmax

VOCABULARY = 101
"""Odd, so that it does not divide among ranks. Token 7 is the word `t7`."""
_LAYER = LayerSpec(heads=4, kv_heads=2, head_size=128, scale=128**-0.5)
_LAYERS, _HIDDEN, _MLP, _EPS, _THETA = 2, 128, 256, 1e-5, 10000.0


def save(folder: Path) -> str:
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder.mkdir(exist_ok=True)
    if (folder / "config.json").exists():
        return str(folder)
    save_file(_weights(), folder / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({f"t{i}": i for i in range(VOCABULARY)}, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": _HIDDEN,
        "intermediate_size": _MLP,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _LAYER.heads,
        "num_key_value_heads": _LAYER.kv_heads,
        "head_dim": _LAYER.head_size,
        "max_position_embeddings": 8192,
        "rms_norm_eps": _EPS,
        "rope_theta": _THETA,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def logprobs(tokens: Sequence[int]) -> Array:
    """`[len(tokens), VOCABULARY]`: of the token that follows each."""
    ops, weights, size = ReferenceOps(), _weights(), _LAYER.head_size
    angles = np.tile(np.outer(range(len(tokens)), _THETA ** -(np.arange(0, size, 2) / size)), 2)
    x = weights["model.embed_tokens.weight"][list(tokens)]
    for index in range(_LAYERS):
        prefix = f"model.layers.{index}."
        w = {name.split(".")[-2]: value for name, value in weights.items() if prefix in name}
        h = ops.rms_norm(x, w["input_layernorm"], _EPS)
        q, k, v = ((h @ w[f"{name}_proj"].T).reshape(len(x), -1, size) for name in "qkv")
        q, k = ops.rope(q, k, np.cos(angles), np.sin(angles))
        x = x + attention(_LAYER, q, k, v) @ w["o_proj"].T
        h = ops.rms_norm(x, w["post_attention_layernorm"], _EPS)
        x = (
            x
            + (ops.activation(h @ w["gate_proj"].T, "silu") * (h @ w["up_proj"].T))
            @ w["down_proj"].T
        )
    return log_softmax(
        ops.rms_norm(x, weights["model.norm.weight"], _EPS) @ weights["lm_head.weight"].T
    )


@cache
def _weights() -> dict[str, Array]:
    random = np.random.default_rng(0)

    def matrix(outputs: int, inputs: int, gain: float = 1) -> Array:
        return random.normal(0, gain * inputs**-0.5, (outputs, inputs))

    def norm() -> Array:
        return random.normal(1, 0.2, _HIDDEN)

    q, kv = _LAYER.heads * _LAYER.head_size, _LAYER.kv_heads * _LAYER.head_size
    weights = {
        "model.embed_tokens": random.normal(0, 0.5, (VOCABULARY, _HIDDEN)),
        "model.norm": norm(),
        "lm_head": matrix(VOCABULARY, _HIDDEN, gain=1.5),
    }
    for index in range(_LAYERS):
        layer = {
            "input_layernorm": norm(),
            "self_attn.q_proj": matrix(q, _HIDDEN, gain=1.5),
            "self_attn.k_proj": matrix(kv, _HIDDEN),
            "self_attn.v_proj": matrix(kv, _HIDDEN),
            "self_attn.o_proj": matrix(_HIDDEN, q),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": matrix(_MLP, _HIDDEN),
            "mlp.up_proj": matrix(_MLP, _HIDDEN),
            "mlp.down_proj": matrix(_HIDDEN, _MLP),
        }
        weights |= {f"model.layers.{index}.{name}": value for name, value in layer.items()}
    return {f"{name}.weight": value.astype(np.float32) for name, value in weights.items()}
