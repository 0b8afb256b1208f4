"""The image settings of each multimodal family's decoder."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from engine.models.definition import Definition
from engine.models.families import common
from engine.models.layers.decoder import Decoder
from engine.models.layers.vision import MRope, Vision


def with_tower(text: Definition, config: Any) -> Definition:
    """`config` is the multimodal model's. Images stay off until `Decoder.takes_images` is set."""
    if config.model_type in ("idefics3", "smolvlm"):
        text = replace(text, aliases=(*text.aliases, ("model.", "model.text_model.")))
    if not isinstance(text, Decoder) or config.vision_config is None:
        return text
    default = Vision(
        model_type=config.model_type,
        hidden_size=text.spec.hidden_size,
        token_id=config.image_token_id,
        placeholder_ids=(config.image_token_id,),
        expanded_id=config.image_token_id,
    )
    adapt = _ADJUSTMENTS.get(config.model_type)
    return replace(text, vision=adapt(default, config) if adapt else default)


def _gemma3(default: Vision, config: Any) -> Vision:
    start = config.boi_token_id
    return replace(default, placeholder_ids=(start,), expanded_id=start, bidirectional="all")


def _gemma4(default: Vision, config: Any) -> Vision:
    bidirectional = config.text_config.use_bidirectional_attention == "vision"
    return replace(default, bidirectional="sliding" if bidirectional else None)


def _qwen(default: Vision, config: Any) -> Vision | None:
    rope = common.rope(config.text_config, partial=True)
    if (
        rope.long_factor_after
    ):  # LongRoPE's frequencies depend on the length, and cached image rows cannot.
        return None
    deepstack = "_vl" in config.model_type
    sections = rope.parameters.get("mrope_section", (24, 20, 20) if deepstack else (11, 11, 10))
    return replace(
        default,
        placeholder_ids=(
            config.vision_start_token_id,
            default.token_id,
            config.vision_end_token_id,
        ),
        deepstack_layers=len(config.vision_config.deepstack_visual_indexes) if deepstack else 0,
        mrope=MRope(rope, tuple(sections)),
    )


_ADJUSTMENTS: dict[str, Callable[[Vision, Any], Vision | None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4,
    "qwen3_5": _qwen,
    "qwen3_5_moe": _qwen,
    "qwen3_vl": _qwen,
    "qwen3_vl_moe": _qwen,
}
