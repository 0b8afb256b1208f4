"""A vision tower: transformers' own model without its decoder, in float32 on the CPU."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel

from engine.models.checkpoints.checkpoint import DummyCheckpoint
from engine.models.checkpoints.dequantizer import Dequantizer
from engine.models.checkpoints.repository import Repository
from engine.models.checkpoints.stored import mismatch, stored_files, stored_weights
from engine.models.fallback.model import parameters_on_meta

_NOT_FOR_IMAGES = ("language_model", "text_model", "audio_tower", "embed_audio")
# What publishers' files and transformers' modules spell differently, and what both become.
_SPELLINGS = (
    (r"^model\.", ""),
    (r"^vision_tower\.vision_model\.", "vision_tower."),
    (r"^vision_embedder\.|^embed_vision\.multimodal_embedder\.", "embed_vision."),
)


class Tower:
    def __init__(self, config: Any, weights: Repository | None) -> None:
        """With no repository the weights are random."""
        with parameters_on_meta():
            self._model = AutoModel.from_config(config, dtype=torch.float32).eval()
        for name in _NOT_FOR_IMAGES:
            setattr(self._model, name, None)
        self._model.load_state_dict(_read(self._model.state_dict(), weights), assign=True)
        if config.model_type == "mistral3":
            # transformers squeezes this result, which breaks an icon that takes one token.
            self._model.multi_modal_projector.register_forward_hook(lambda _, __, x: x[None])
        self._takes = inspect.signature(self._model.get_image_features).parameters

    @torch.inference_mode()
    def features(self, inputs: Mapping[str, Any]) -> list[NDArray[np.float32]]:
        """Of one image: its embeddings and then any deepstack features, each `[tokens, width]`."""
        own = {name: value for name, value in inputs.items() if name in self._takes}
        output = self._model.get_image_features(**own, return_dict=True)
        found = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return [torch.cat(list(pieces)).numpy() for pieces in found]


def _read(empty: Mapping[str, torch.Tensor], weights: Repository | None) -> dict[str, torch.Tensor]:
    if weights is None:
        take = DummyCheckpoint().take
        return {name: take(name, *item.shape).read().float() for name, item in empty.items()}
    parts = tuple({_normalized_name(name).partition(".")[0] for name in empty})
    found, _ = stored_weights(
        weights,
        stored_files(weights),
        Dequantizer(),
        lambda name: _normalized_name(name).startswith(parts),
    )
    stored, tensors = {_normalized_name(name): weight for name, weight in found.items()}, {}
    for name, item in empty.items():
        if (weight := stored.get(_normalized_name(name))) is None:
            raise mismatch(weights, f"lack {name}, which images need")
        if weight.shape != item.shape:
            raise mismatch(weights, f"have {name} as {list(weight.shape)}, not {list(item.shape)}")
        tensors[name] = weight.read().to(item.dtype, copy=True)
    return tensors


def _normalized_name(name: str) -> str:
    for pattern, replacement in _SPELLINGS:
        name = re.sub(pattern, replacement, name)
    return name
