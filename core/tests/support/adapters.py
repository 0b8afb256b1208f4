"""Random LoRA adapters in PEFT's format, written without it. peers/against_peft.py uses PEFT."""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_NOT_SERVED = ("vis", "audio", "multi_modal", ".experts.")


def every_linear(name):
    return not any(word in name for word in _NOT_SERVED)


def save_adapter(folder, reference, wanted=every_linear, *, base=None, seed=0, rank=4):
    """Returns a copy of `reference` with the adapter merged into it."""
    merged, tensors = copy.deepcopy(reference), {}
    generator = torch.Generator().manual_seed(seed)
    for name, module in merged.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and wanted(name):
            is_conv1d = isinstance(module, Conv1D)
            outputs, inputs = module.weight.shape[:: -1 if is_conv1d else 1]
            a = torch.randn(rank, inputs, generator=generator) / inputs**0.5
            b = torch.randn(outputs, rank, generator=generator) / 10
            update = 2 * b @ a
            # A new parameter, since a tied embedding does not change.
            module.weight = torch.nn.Parameter(module.weight + (update.T if is_conv1d else update))
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
    Path(folder).mkdir(exist_ok=True)
    save_file(tensors, Path(folder, WEIGHTS))
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    Path(folder, CONFIG).write_text(json.dumps(config | {"base_model_name_or_path": base}))
    return merged


def change_adapter(folder, tensors=None, **settings):
    """A tensor of None is taken out."""
    path = Path(folder, CONFIG)
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    held = {name: item.clone() for name, item in load_file(Path(folder, WEIGHTS)).items()}
    held |= {f"base_model.model.{name}": item for name, item in (tensors or {}).items()}
    save_file({name: t for name, t in held.items() if t is not None}, Path(folder, WEIGHTS))
