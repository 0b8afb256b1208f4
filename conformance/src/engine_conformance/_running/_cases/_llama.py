"""A tiny random Llama checkpoint, and its logprobs by the reference."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from engine_conformance._running._reference import Array, ReferenceOps, attention, log_softmax
from engine_conformance._shapes import Shapes

WORDS = 101
"""Odd, so that it does not divide among ranks. Token 7 is the word `t7`."""
_LAYERS, _EPS, _THETA = 2, 1e-5, 10000.0


def save(folder: Path, shapes: Shapes) -> str:
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder.mkdir(exist_ok=True)
    if (folder / "config.json").exists():
        return str(folder)
    save_file(_weights(shapes), folder / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({f"t{i}": i for i in range(shapes.vocab(WORDS))}, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    layer, (hidden, mlp) = shapes.layer(4, 2), _widths(shapes)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": shapes.vocab(WORDS),
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": layer.heads,
        "num_key_value_heads": layer.kv_heads,
        "head_dim": layer.head_size,
        "max_position_embeddings": 8192,
        "rms_norm_eps": _EPS,
        "rope_theta": _THETA,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def logprobs(tokens: Sequence[int], shapes: Shapes) -> Array:
    """`[len(tokens), vocabulary]`: of the token that follows each."""
    ops, weights, size = ReferenceOps(), _weights(shapes), shapes.head_size
    angles = np.tile(np.outer(range(len(tokens)), _THETA ** -(np.arange(0, size, 2) / size)), 2)
    x = weights["model.embed_tokens.weight"][list(tokens)]
    for index in range(_LAYERS):
        prefix = f"model.layers.{index}."
        w = {name.split(".")[-2]: value for name, value in weights.items() if prefix in name}
        h = ops.rms_norm(x, w["input_layernorm"], _EPS)
        q, k, v = ((h @ w[f"{name}_proj"].T).reshape(len(x), -1, size) for name in "qkv")
        q, k = ops.rope(q, k, np.cos(angles), np.sin(angles))
        x = x + attention(shapes.layer(4, 2), q, k, v) @ w["o_proj"].T
        h = ops.rms_norm(x, w["post_attention_layernorm"], _EPS)
        x = (
            x
            + (ops.activation(h @ w["gate_proj"].T, "silu") * (h @ w["up_proj"].T))
            @ w["down_proj"].T
        )
    return log_softmax(
        ops.rms_norm(x, weights["model.norm.weight"], _EPS) @ weights["lm_head.weight"].T
    )


def _widths(shapes: Shapes) -> tuple[int, int]:
    return shapes.width(128), 2 * shapes.width(128)


@cache
def _weights(shapes: Shapes) -> dict[str, Array]:
    random, layer, (hidden, mlp) = np.random.default_rng(0), shapes.layer(4, 2), _widths(shapes)

    def matrix(outputs: int, inputs: int, gain: float = 1) -> Array:
        return random.normal(0, gain * inputs**-0.5, (outputs, inputs))

    def norm() -> Array:
        return random.normal(1, 0.2, hidden)

    q, kv = layer.heads * layer.head_size, layer.kv_heads * layer.head_size
    weights = {
        "model.embed_tokens": random.normal(0, 0.5, (shapes.vocab(WORDS), hidden)),
        "model.norm": norm(),
        "lm_head": matrix(shapes.vocab(WORDS), hidden, gain=1.5),
    }
    for index in range(_LAYERS):
        own = {
            "input_layernorm": norm(),
            "self_attn.q_proj": matrix(q, hidden, gain=1.5),
            "self_attn.k_proj": matrix(kv, hidden),
            "self_attn.v_proj": matrix(kv, hidden),
            "self_attn.o_proj": matrix(hidden, q),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": matrix(mlp, hidden),
            "mlp.up_proj": matrix(mlp, hidden),
            "mlp.down_proj": matrix(hidden, mlp),
        }
        weights |= {f"model.layers.{index}.{name}": value for name, value in own.items()}
    return {f"{name}.weight": value.astype(np.float32) for name, value in weights.items()}
