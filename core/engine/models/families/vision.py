"""The families that take images: what each one's decoder needs to know of its tower."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from engine.models.definition import Definition
from engine.models.families import common
from engine.models.layers.decoder import Decoder
from engine.models.layers.vision import MRope, Vision


def with_tower(text: Definition, config: Any) -> Definition:
    """`config` is the multimodal model's. The result still runs as text only: see `Decoder`."""
    if config.model_type in ("idefics3", "smolvlm"):
        text = replace(text, aliases=(*text.aliases, ("model.", "model.text_model.")))
    if not isinstance(text, Decoder) or config.vision_config is None:
        return text
    plain = Vision(
        model_type=config.model_type,
        hidden_size=text.spec.hidden_size,
        token_id=config.image_token_id,
        placeholder_ids=(config.image_token_id,),
        expanded_id=config.image_token_id,
    )
    adapt = _UNLIKE_THE_PLAIN.get(config.model_type)
    return replace(text, vision=adapt(plain, config) if adapt else plain)


def _gemma3(plain: Vision, config: Any) -> Vision:
    start = config.boi_token_id
    return replace(plain, placeholder_ids=(start,), expanded_id=start, bidirectional="all")


def _gemma4(plain: Vision, config: Any) -> Vision:
    sees_ahead = config.text_config.use_bidirectional_attention == "vision"
    return replace(plain, bidirectional="sliding" if sees_ahead else None)


def _qwen(plain: Vision, config: Any) -> Vision | None:
    rope = common.rope(config.text_config, partial=True)
    if rope.long_after:  # Its frequencies change with the length, and an image's rows cannot.
        return None
    deepstack = "_vl" in config.model_type
    sections = rope.parameters.get("mrope_section", (24, 20, 20) if deepstack else (11, 11, 10))
    return replace(
        plain,
        placeholder_ids=(config.vision_start_token_id, plain.token_id, config.vision_end_token_id),
        deepstack_layers=len(config.vision_config.deepstack_visual_indexes) if deepstack else 0,
        mrope=MRope(rope, tuple(sections)),
    )


_UNLIKE_THE_PLAIN: dict[str, Callable[[Vision, Any], Vision | None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4,
    "qwen3_5": _qwen,
    "qwen3_5_moe": _qwen,
    "qwen3_vl": _qwen,
    "qwen3_vl_moe": _qwen,
}
