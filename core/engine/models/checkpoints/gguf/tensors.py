"""Undoes what llama.cpp's converter does to tensors: their names, order and folded constants."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from engine.contract import Weight
from engine.models.checkpoints.dequantizer import Dequantizer
from engine.models.checkpoints.gguf.blocks import as_weight
from engine.models.checkpoints.gguf.config import model_config
from engine.models.checkpoints.gguf.model_file import ModelFile
from engine.models.checkpoints.weights import (
    concatenated,
    derived,
    reshaped,
    selected,
    sliced,
    transposed,
)

Config = Mapping[str, Any]

_MODEL_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_ARCHITECTURE_NAMES = {
    "gemma3": {"ffn_norm": "pre_feedforward_layernorm"},
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gpt-oss": {"ffn_gate_inp": "mlp.router"},
}
# The first three are part of the configuration. The others are a vision tower's.
_NOT_WEIGHTS = ("rope_freqs.", "rope_factors_long.", "rope_factors_short.", "v.", "mm.")


def gguf_weights(file: ModelFile, dequantizer: Dequantizer) -> dict[str, Weight]:
    """By transformers' names. An unknown tensor keeps its GGUF name, and later fails as unused."""
    config = model_config(file)
    extra = range(config["num_hidden_layers"], file.size("block_count"))
    layers: dict[int, _Tensors] = defaultdict(lambda: _Tensors(file))
    outer = _Tensors(file)
    for name, tensor in file.tensors.items():
        if (found := re.fullmatch(r"blk\.(\d{1,9})\.(.+)", name)) and int(found[1]) not in extra:
            layers[int(found[1])][found[2]] = as_weight(tensor, dequantizer)
        elif not found and not name.startswith(_NOT_WEIGHTS):
            outer[name] = as_weight(tensor, dequantizer)
    for tensors in (outer, *layers.values()):
        for restore in _RESTORERS[file.architecture]:
            restore(tensors, config)
    weights = {_renamed(name, _MODEL_NAMES): weight for name, weight in outer.items()}
    names = _LAYER_NAMES | _ARCHITECTURE_NAMES.get(file.architecture, {})
    for index, layer in layers.items():
        weights |= {f"model.layers.{index}.{_renamed(n, names)}": w for n, w in layer.items()}
    return {name: replace(weight, name=name) for name, weight in weights.items()}


class _Tensors(dict[str, Weight]):
    """One layer's tensors. The methods ignore names that it does not have."""

    def __init__(self, file: ModelFile) -> None:
        self._header = file.header

    def change(self, name: str, change: Callable[[Weight], Weight]) -> None:
        if name in self:
            self[name] = change(self[name])

    def swap_axes(self, name: str, grid: Sequence[int], skipped: int = 0, axis: int = 0) -> None:
        """Views the rows after `skipped` with the shape `grid`, and swaps its axes 1 and 2."""
        if name in self:
            self.check_size(name, skipped + math.prod(grid), axis)
            order = np.arange(math.prod(grid)).reshape(grid).swapaxes(1, 2).ravel() + skipped
            self[name] = selected(self[name], [*range(skipped), *order.tolist()], axis)

    def split(self, name: str, sizes: Mapping[str, int]) -> None:
        if name in self:
            self.check_size(name, sum(sizes.values()))
            full, start = self.pop(name), 0
            for part, size in sizes.items():
                self[part], start = sliced(full, range(start, start + size)), start + size

    def check_size(self, name: str, size: int, axis: int = 0) -> None:
        if (weight := self[name]).shape[axis : axis + 1] != (size,):
            raise self._header.damaged(f"{weight.name} cannot be {list(weight.shape)}")


def _renamed(name: str, names: Mapping[str, str]) -> str:
    stem, dot, suffix = name.partition(".")
    return names.get(name) or names.get(stem, stem) + dot + suffix


def _split_qkv(layer: _Tensors, config: Config) -> None:
    """The converter can fuse Q, K and V into `attn_qkv`."""
    query, key = (config[f"num_{n}_heads"] * config["head_dim"] for n in ("attention", "key_value"))
    for kind in ("weight", "bias"):
        sizes = {f"attn_q.{kind}": query, f"attn_k.{kind}": key, f"attn_v.{kind}": key}
        layer.split(f"attn_qkv.{kind}", sizes)


def _unpermute_qk(layer: _Tensors, config: Config) -> None:
    """Undoes the converter's Q/K permutation from NeoX-style to interleaved rope."""
    for name, heads in (("q", "num_attention_heads"), ("k", "num_key_value_heads")):
        for kind in ("weight", "bias"):
            layer.swap_axes(f"attn_{name}.{kind}", (config[heads], config["head_dim"] // 2, 2))


def _zero_center_norms(layer: _Tensors, config: Config) -> None:
    for name in layer:
        if name.endswith("norm.weight") and name != "ssm_norm.weight":
            layer[name] = derived(layer[name], lambda stored: stored.float() - 1)


def _fuse_gate_up(layer: _Tensors, config: Config) -> None:
    """Fuses `ffn_gate_exps` and `ffn_up_exps`: each expert's gate rows, then its up rows."""
    for kind in ("weight", "bias"):
        gate, up = (layer.get(f"ffn_{name}_exps.{kind}") for name in ("gate", "up"))
        if gate and up and gate.shape == up.shape and len(gate.shape) > 1:
            del layer[f"ffn_gate_exps.{kind}"], layer[f"ffn_up_exps.{kind}"]
            count, size, *width = gate.shape
            name = f"ffn_gate_up_exps.{kind}"
            layer[name] = concatenated([gate, up])
            layer.swap_axes(name, (1, 2, count))
            layer[name] = reshaped(layer[name], count, 2 * size, *width)


def _interleave_experts(layer: _Tensors, config: Config) -> None:
    """In gpt-oss the rows of gate and up alternate, and the inputs come before the outputs."""
    for kind in ("weight", "bias"):
        layer.swap_axes(f"ffn_gate_up_exps.{kind}", (1, 2, config["intermediate_size"]), axis=1)
    # Cached, or the whole bias would be permuted again for each expert's slice.
    layer.change("ffn_gate_up_exps.bias", lambda bias: replace(bias, read=cache(bias.read)))
    for name in ("ffn_gate_up_exps.weight", "ffn_down_exps.weight"):
        if name in layer:
            layer.check_size(name, config["num_local_experts"])
            layer[name] = transposed(layer[name])


def _restore_delta_net(layer: _Tensors, config: Config) -> None:
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    keys, head_size = 2 * key_heads * config["linear_key_head_dim"], config["linear_value_head_dim"]
    values = heads * head_size
    layer.split(
        "attn_qkv_gate.weight", {"attn_qkv.weight": keys + values, "attn_gate.weight": values}
    )
    layer.split("ssm_beta_alpha.weight", {"ssm_beta.weight": heads, "ssm_alpha.weight": heads})
    if heads > key_heads:
        # The file tiles the value heads over the key heads. transformers groups them by key head.
        grid = 1, heads // key_heads, key_heads
        for name in ("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight"):
            layer.swap_axes(name, grid)
        for name in ("attn_qkv.weight", "ssm_conv1d.weight"):
            layer.swap_axes(name, (*grid, head_size), skipped=keys)
        layer.swap_axes("attn_gate.weight", (*grid, head_size))
        layer.swap_axes("ssm_out.weight", (*grid, head_size), axis=1)
    layer.change("ssm_a", lambda weight: derived(weight, lambda rate: (-rate.float()).log()))
    layer.change("ssm_conv1d.weight", lambda w: reshaped(w, w.shape[0], 1, *w.shape[1:]))
    layer.change("ffn_gate_inp_shexp.weight", lambda w: reshaped(w, 1, math.prod(w.shape)))


_RESTORERS: dict[str, list[Callable[[_Tensors, Config], None]]] = {
    "llama": [_split_qkv, _unpermute_qk, _fuse_gate_up],
    "mistral3": [_split_qkv, _unpermute_qk, _fuse_gate_up],
    "qwen2": [_split_qkv],
    "qwen3": [_split_qkv],
    "qwen3moe": [_split_qkv, _fuse_gate_up],
    "qwen35": [_zero_center_norms, _restore_delta_net],
    "qwen35moe": [_zero_center_norms, _restore_delta_net, _fuse_gate_up],
    "gemma3": [_split_qkv, _zero_center_norms],
    "phi3": [],
    "gpt-oss": [_split_qkv, _fuse_gate_up, _interleave_experts],
}
