"""Traces a transformers class's attention calls, to see whether paged attention can serve them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from engine.contract import LayerSpec

TRACING_ATTENTION = "engine_tracing"
_LAYER_TYPES = {"full_attention", "sliding_attention"}
# What a model may hand to its attention function without changing the result.
_HARMLESS = {"dropout", "position_ids", "cache_position"}


class UnsupportedModel(Exception):
    """Its message says why the model would give wrong results on paged attention."""


def check_config(config: Any) -> None:
    if config.is_encoder_decoder:
        raise UnsupportedModel("it is an encoder-decoder model")
    config = config.get_text_config()
    if other := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnsupportedModel(f"its layer_types include {min(other)}")
    if getattr(config, "alibi", False):
        raise UnsupportedModel("it has alibi")
    if "longrope" in repr(getattr(config, "rope_parameters", None)):
        raise UnsupportedModel("its longrope would depend on the other requests in a batch")


def check_module(module: Any, name: str) -> None:
    if name not in (type(module).__name__, module.config.model_type):
        raise UnsupportedModel(f"the decoder of its model_type is {type(module).__name__}")
    if getattr(module, "_is_stateful", False):
        raise UnsupportedModel("it has recurrent layers")
    if not module.is_backend_compatible():
        raise UnsupportedModel("its class does not use the attention interface")
    if "logits_to_keep" not in inspect.signature(module.forward).parameters:
        raise UnsupportedModel("its class takes no logits_to_keep")


@dataclass(frozen=True)
class _Mask:
    window: int | None


@torch.no_grad()
def trace_attention_layers(module: Any) -> list[LayerSpec]:
    """Each layer's attention settings, recorded from one forward pass on the meta device."""
    layers: list[LayerSpec] = []
    module.to("meta")
    module.config._experts_implementation = "batched_mm"  # The one that needs no values.
    for part in module.modules():
        if isinstance(kind := getattr(part, "rope_type", None), str) and kind == "dynamic":
            part.rope_type = "default"  # It would look at the positions.
    ids = torch.zeros(1, 3, dtype=torch.long, device="meta")
    module(ids, attention_mask=ids, position_ids=ids, use_cache=False, engine_layers=layers)
    if len(layers) < module.config.get_text_config().num_hidden_layers:
        raise UnsupportedModel("some of its layers do not use the attention interface")
    return layers


def _tracing_mask(
    *, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> _Mask:
    span = 2 * (local_size or 8)
    keys, query, zero = torch.arange(2 * span), torch.tensor(span + 1), torch.tensor(0)
    expected = (keys <= query) & (keys > query - (local_size or 2 * span))
    if not torch.equal(mask_function(zero, zero, query, keys), expected):
        raise UnsupportedModel("its mask is neither causal nor a sliding window")
    return _Mask(local_size)


def _tracing_attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Any = None,
    *,
    engine_layers: list[LayerSpec] | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if engine_layers is None:
        raise UnsupportedModel("its layers do not pass keywords on to attention")
    if not isinstance(attention_mask, _Mask):
        raise UnsupportedModel("it makes a mask of its own")
    if others.get("s_aux") is not None:
        raise UnsupportedModel("it has attention sinks")
    for name in sorted(others.keys() - _HARMLESS):
        if others[name] is not None and not isinstance(others[name], bool):
            raise UnsupportedModel(f"its attention takes {name}")
    if not q.shape[-1] == k.shape[-1] == v.shape[-1]:
        raise UnsupportedModel("its keys and values differ in size")
    # The mask decides the window, as it does in transformers' eager attention.
    engine_layers.append(
        LayerSpec(
            heads=q.shape[1],
            kv_heads=k.shape[1],
            head_size=q.shape[-1],
            scale=q.shape[-1] ** -0.5 if scaling is None else float(scaling),
            window=attention_mask.window,
            softcap=softcap,
        )
    )
    return q.transpose(1, 2).contiguous(), None


AttentionInterface.register(TRACING_ATTENTION, _tracing_attention)
AttentionMaskInterface.register(TRACING_ATTENTION, _tracing_mask)
