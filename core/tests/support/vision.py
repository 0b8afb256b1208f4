"""Tiny random checkpoints that take images, and what transformers makes of them."""

import base64
import inspect
import io
import json
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoTokenizer, ProcessorMixin

from engine.models.towers.processor import processor_class
from engine.runtime.images import encoder
from engine.runtime.images.child import ImageWorker

from support.families import FAMILIES, published, save_published
from support.models import BOS, EOS, byte_tokenizer, load_reference

FIRST_ID, VOCAB_SIZE = 258, 288
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 2}
_TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
_TEXT |= {"bos_token_id": BOS, "eos_token_id": EOS}
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% if m.content is string %}"
    "{{ m.content }}{% else %}{% for p in m.content %}{% if p.type == 'image' %}PLACEHOLDER"
    "{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}{{ m.tool_calls | default('') }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def _qwen(family):
    config = published(family)
    config["vision_config"] |= {"depth": 2, "num_position_embeddings": 16}
    if "_vl" in family:
        config["vision_config"]["deepstack_visual_indexes"] = [0, 1]
    names = ["image_token_id", "vision_start_token_id", "vision_end_token_id", "video_token_id"]
    return {
        "config": config | {name: FIRST_ID + at for at, name in enumerate(names)},
        "tokens": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
        "classes": ("qwen3_vl.Qwen3VL", "qwen2_vl.Qwen2VL"),
        "images": {"patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 512}},
    }


def _gemma(config, classes, placeholder, images, whole):
    names = ["image_token", "boi_token", "eoi_token"]
    suffix = "_index" if config["model_type"] == "gemma3" else "_id"
    return {
        "config": config | {name + suffix: FIRST_ID + at for at, name in enumerate(names)},
        "tokens": {name: f"<{name}>" for name in [*names, "audio_token", "boa_token", "eoa_token"]},
        "placeholder": placeholder,
        "classes": (classes, classes),
        "images": images,
        "whole": whole,
    }


def _gemma3(family):
    config = {"model_type": family, "mm_tokens_per_image": 16, "vision_config": _TOWER}
    config["text_config"] = _TEXT | FAMILIES["gemma3_text"]
    images = {"size": {"height": 16, "width": 16}}
    return _gemma(config, "gemma3.Gemma3", "<boi_token>", images, {"image_seq_length": 16})


def _gemma4(family):
    config = published(family, pad_token_id=5, vocab_size_per_layer_input=VOCAB_SIZE)
    images = {"patch_size": 2, "max_soft_tokens": 70}
    if family == "gemma4_unified":
        config["vision_config"] = {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16}
    else:
        config["vision_config"] |= {"position_embedding_size": 64}
    return _gemma(config, "gemma4.Gemma4", "<image_token>", images, {})


def _mistral3(family):
    config = published(family) | {"image_token_index": FIRST_ID}
    config["vision_config"]["image_size"] = 24
    return {
        "config": config,
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "placeholder": "[IMG]",
        "classes": ("pixtral.Pixtral", "pixtral.Pixtral"),
        "images": {"patch_size": 2, "size": {"longest_edge": 24}},
        "whole": {"patch_size": 2, "spatial_merge_size": 2},
    }


def _smolvlm(family):
    config = {"model_type": family, "image_token_id": FIRST_ID, "scale_factor": 2}
    config |= {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _TOWER}
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    name = {"smolvlm": "smolvlm.SmolVLM", "idefics3": "idefics3.Idefics3"}[family]
    return {
        "config": config | {"pad_token_id": 5},
        "tokens": ["<image>", "<fake_token_around_image>", "<global-img>", *tiles],
        "placeholder": "<image>",
        "classes": (name, name),
        "images": {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        "whole": {"image_seq_len": 16},
    }


VISION_FAMILIES = {
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], _qwen),
    **dict.fromkeys(["gemma4", "gemma4_moe", "gemma4_unified"], _gemma4),
    **dict.fromkeys(["idefics3", "smolvlm"], _smolvlm),
    "gemma3": _gemma3,
    "mistral3": _mistral3,
}


def save_vision_model(folder, family):
    parts = VISION_FAMILIES[family](family)
    parts["config"]["text_config"]["vocab_size"] = VOCAB_SIZE
    save_published(folder, parts["config"])
    tokenizer, tokens = byte_tokenizer(), parts["tokens"]
    named = tokens if isinstance(tokens, dict) else {}
    tokenizer.add_tokens(list(named.values() or tokens), special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("PLACEHOLDER", parts["placeholder"])
    tokenizer.save_pretrained(folder)
    path = Path(folder, "tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | named))
    Path(folder, "preprocessor_config.json").write_text(json.dumps(parts["images"]))
    Path(folder, "processor_config.json").write_text(json.dumps(parts.get("whole", {})))
    return str(folder)


def drawn(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def as_bytes(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    content = image if isinstance(image, bytes) else as_bytes(image)
    return "data:image/png;base64," + base64.b64encode(content).decode()


class _InThisProcess(ImageWorker):
    def close(self):
        pass


def without_image_process():
    """The same work in this process, which spares the seconds that another takes to start."""
    return patch.object(encoder, "ImageProcess", _InThisProcess)


class Reference:
    """transformers' processor and whole model, on a whole conversation."""

    def __init__(self, folder, family):
        parts, self._family = VISION_FAMILIES[family](family), family
        self._model = load_reference(folder)
        kind, (package, name) = processor_class(parts["classes"][0]), parts["classes"][1].split(".")
        images = import_module(f"transformers.models.{package}.image_processing_pil_{package}")
        given = dict.fromkeys(kind.get_attributes()) | parts.get("whole", {})
        given["tokenizer"] = AutoTokenizer.from_pretrained(folder)
        given["image_processor"] = getattr(images, f"{name}ImageProcessorPil")(**parts["images"])
        # Their parts for video need torchvision and num2words.
        with (
            patch.object(ProcessorMixin, "check_argument_for_proper_class"),
            patch.object(inspect.getmodule(kind), "num2words", True, create=True),
        ):
            self._processor = kind(**given)

    @torch.no_grad()
    def assert_matches(self, messages, result, tolerance=0.01):
        lists = [item["content"] for item in messages if isinstance(item["content"], list)]
        images = [part["image"] for parts in lists for part in parts if "image" in part]
        render = self._processor.tokenizer.apply_chat_template
        text = render(messages, add_generation_prompt=True, tokenize=False)
        inputs = self._processor(
            images=[images],
            text=[text],
            add_special_tokens=False,
            padding=False,
            return_tensors="pt",
        )
        assert inputs["input_ids"][0].tolist() == result.prompt_token_ids
        if self._family == "gemma4_unified":
            _merge_patches(inputs)
        output, length = result.outputs[0], len(result.prompt_token_ids)
        more = torch.tensor([output.token_ids])
        for name in {"input_ids", "token_type_ids", "mm_token_type_ids"} & inputs.keys():
            inputs[name] = torch.cat([inputs[name], more * (name == "input_ids")], dim=1)
        del inputs["attention_mask"]
        if self._family == "gemma4_unified":
            # Its `forward` lets every layer see ahead. These masks of its own are like Google's.
            empty, kinds = torch.empty(*inputs["input_ids"].shape, 1), inputs["mm_token_type_ids"]
            masks = self._model.create_masks_for_generate
            inputs["attention_mask"] = masks(self._model.config, empty, None, None, None, kinds)
        expected = self._model(**inputs).logits[0].log_softmax(-1)
        assert output.token_ids == expected[length - 1 : -1].argmax(-1).tolist()
        scored = result.prompt_logprobs[1:] if result.prompt_logprobs else [{}] * (length - 1)
        for row, entry in zip(expected[:-1], scored + output.logprobs, strict=True):
            found = [logprob.logprob for logprob in entry.values()]
            assert found == pytest.approx(row[list(entry)].tolist(), abs=tolerance)


def _merge_patches(inputs):
    """From Gemma 4's inputs to those of its 12B, by transformers' own function.

    That is in a module which imports torchvision, so it is run by itself.
    """
    package = import_module("transformers.models.gemma4_unified")
    source = Path(package.__file__).with_name("image_processing_gemma4_unified.py").read_text()
    start = source.index("def patches_merge")
    function = source[start : source.index("\n\n\n", start)]
    exec(function, scope := {"torch": torch, "math": import_module("math")})
    pixels, places = torch.zeros(2, 70, 108), torch.full((2, 70, 2), -1)
    for at, xy in enumerate(inputs["image_position_ids"]):
        count = int((xy[:, 0] >= 0).sum())
        own = inputs["pixel_values"][None, at, :count], xy[None, :count]
        pixels[at, : count // 9], places[at, : count // 9] = scope["patches_merge"](
            *own, count // 9
        )
    inputs["pixel_values"], inputs["image_position_ids"] = pixels, places
