"""An image as the tower's input, and as the text that stands for it in a prompt."""

import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from engine._errors import ConfigError, ModelError, RequestError
from engine.models.checkpoints.repository import Repository

_QWEN = "qwen3_vl.Qwen3VL", "qwen2_vl.Qwen2VL"
# By model_type: the processor, and the image processor, whose variant on Pillow is taken.
_CLASSES = {
    "gemma3": ("gemma3.Gemma3", "gemma3.Gemma3"),
    "gemma4": ("gemma4.Gemma4", "gemma4.Gemma4"),
    "gemma4_unified": ("gemma4.Gemma4", "gemma4.Gemma4"),
    "idefics3": ("idefics3.Idefics3", "idefics3.Idefics3"),
    "mistral3": ("pixtral.Pixtral", "pixtral.Pixtral"),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    # Its own processor writes the same text, and needs a package that only videos use.
    "smolvlm": ("idefics3.Idefics3", "smolvlm.SmolVLM"),
}


@dataclass(frozen=True)
class Processed:
    text: str
    inputs: Mapping[str, Any]
    grid: tuple[int, int] | None
    """For M-RoPE: its height and width in tokens."""


class Processor:
    def __init__(
        self, model_type: str, repository: Repository, tokenizer: Any, options: Mapping[str, Any]
    ) -> None:
        """`options` are --mm-processor-kwargs."""
        processor_name, image_processor_name = _CLASSES[model_type]
        settings = repository.read_json("processor_config.json") or {}
        own = settings.get("image_processor") or repository.read_json("preprocessor_config.json")
        if own is None:
            raise ModelError(
                f"{repository.name} has no preprocessor_config.json, which images need. "
                "Copy it and processor_config.json from the model that this one was made of."
            )
        if model_type == "gemma4_unified":
            own = _with_merged_patches(own)
        # transformers is to stop taking these in a call, and vLLM's users know them best.
        sizes = {name: options[name] for name in ("min_pixels", "max_pixels") if name in options}
        kind = _named(image_processor_name, "image_processing_pil", "ImageProcessorPil")
        images = kind.from_dict({**own, **sizes})
        known = images.valid_kwargs.__annotations__.keys()
        if unknown := options.keys() - known:
            raise ConfigError(
                f"--mm-processor-kwargs has {min(unknown)!r}, which this model's image processor "
                f"does not take. Use some of: {', '.join(sorted(known))}."
            )
        base = processor_class(processor_name)
        # Video processors need torchvision, so the parts for video and sound stay None.
        lenient = type(base.__name__, (base,), {"check_argument_for_proper_class": lambda *_: None})
        parameters = inspect.signature(base).parameters
        self._processor = lenient(
            **{name: value for name, value in settings.items() if name in parameters}
            | dict.fromkeys(base.get_attributes())
            | {"image_processor": images, "tokenizer": tokenizer}
        )
        self._options = {name: value for name, value in options.items() if name not in sizes}

    def process(self, image: Any) -> Processed:
        processor = self._processor
        try:
            inputs = processor(
                images=[image],
                text=[processor.image_token],
                images_kwargs=self._options,
                return_text_replacement_offsets=True,
                return_tensors="pt",
                padding=False,
            )
        except ValueError as error:
            raise RequestError(
                f"The model cannot take an image of {image.width}x{image.height} pixels "
                f"({str(error).rstrip('.')}). Resize it."
            ) from error
        ((replaced,),), grid = inputs.pop("text_replacement_offsets"), None
        if "image_grid_thw" in inputs:
            merged = self._options.get("merge_size", processor.image_processor.merge_size)
            _, height, width = inputs["image_grid_thw"][0].tolist()
            grid = height // merged, width // merged
        return Processed(replaced["replacement"], inputs, grid)


def processor_class(short: str) -> Any:
    # Pixtral's processor imports a function from a torchvision module. The PIL variant has it too.
    stem = "transformers.models.pixtral.image_processing"
    if short.startswith("pixtral") and find_spec("torchvision") is None:
        sys.modules[f"{stem}_pixtral"] = import_module(f"{stem}_pil_pixtral")
    return _named(short, "processing", "Processor")


def _named(short: str, module: str, suffix: str) -> Any:
    """From its own module: at the top, transformers hides some unless torchvision is there."""
    package, name = short.split(".")
    found = import_module(f"transformers.models.{package}.{module}_{package}")
    return getattr(found, name + suffix)


def _with_merged_patches(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Gemma 4 12B's image processor needs torchvision. It is Gemma 4's, but for joining the
    patches of each token into one."""
    size = settings.get("patch_size", 16) * settings.get("pooling_kernel_size", 3)
    return {**settings, "patch_size": size, "pooling_kernel_size": 1}
