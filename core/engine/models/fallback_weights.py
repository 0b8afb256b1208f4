"""Fills a transformers module with its weights, through the worker's ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from engine.contract import Weight
from engine.models.checkpoint import Checkpoint, StoredCheckpoint
from engine.models.parts import Parts
from engine.models.weights import filled


def place_weights(module: Any, parts: Parts[torch.Tensor]) -> torch.device:
    """Returns the device that the worker put them on."""
    checkpoint, saved = parts.checkpoint, module.state_dict(keep_vars=True)
    names: dict[int, list[str]] = {}  # Tied parameters have several.
    for name, tensor in saved.items():
        names.setdefault(id(tensor), []).append(name)
    take: Callable[..., Weight] = checkpoint.take
    if not all(any(name in checkpoint for name in aliases) for aliases in names.values()):
        take = _converted(module, checkpoint)

    device = parts.ops.constant(filled("origin", 0, 1)).device
    # The largest first, while memory is still free for its copy.
    for aliases in sorted(names.values(), key=lambda aliases: -saved[aliases[0]].numel()):
        empty = saved[aliases[0]]
        weight = take(
            next((name for name in aliases if name in checkpoint), aliases[0]), *empty.shape
        )
        if isinstance(empty, nn.Parameter):
            value: torch.Tensor = nn.Parameter(parts.ops.constant(weight), requires_grad=False)
        else:
            value = weight.read().to(empty.dtype, copy=True)
        for name in aliases:
            checkpoint.discard(name)
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, value)
    module.to(device)
    return device


def _converted(module: Any, checkpoint: Checkpoint) -> Callable[..., Weight]:
    """For a checkpoint that transformers renames or merges as it loads. This does not stream."""
    assert isinstance(checkpoint, StoredCheckpoint), "random weights have every name"
    repository = checkpoint.repository
    try:
        loaded, report = type(module).from_pretrained(
            repository.name,
            config=module.config,
            revision=repository.revision,
            cache_dir=repository.download_dir,
            dtype="auto",
            output_loading_info=True,
        )
    except RuntimeError as error:
        raise checkpoint.mismatch("do not have the model's shapes") from error
    if report["missing_keys"]:
        raise checkpoint.mismatch(f"lack {min(report['missing_keys'])}")
    if report["unexpected_keys"]:
        raise checkpoint.mismatch(f"have {min(report['unexpected_keys'])}, which has no place")
    checkpoint.discard_rest()
    tensors = loaded.state_dict()
    return lambda name, *shape: Weight(name=name, shape=shape, read=lambda: tensors.pop(name))
