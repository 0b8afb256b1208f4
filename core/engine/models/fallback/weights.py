"""Fills a transformers module with its weights, through the worker's ops."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from engine._errors import ModelError
from engine.contract import Weight
from engine.models.checkpoints.checkpoint import OTHER_HEADS, Checkpoint, StoredCheckpoint
from engine.models.checkpoints.stored import stored_format
from engine.models.checkpoints.weights import filled
from engine.models.layers.builder import Builder
from engine.models.lora.config import MERGE_WITH_PEFT
from engine.models.lora.merging import MergedCheckpoint


def place_weights(module: Any, builder: Builder[torch.Tensor]) -> torch.device:
    """Returns the device that the worker put them on."""
    checkpoint, saved = builder.checkpoint, _tensors(module)
    paths = dict(zip(saved, module.state_dict(), strict=True))
    take: Callable[..., Weight] = checkpoint.take
    groups = _aliases(saved)
    merged = checkpoint if isinstance(checkpoint, MergedCheckpoint) else None
    stored = merged.base if merged else checkpoint
    if merged and any(type(item).__name__ == "Conv1D" for item in module.modules()):
        raise merged.adapter.error("is for Conv1D layers outside GPT-2", MERGE_WITH_PEFT)
    # An unexpected tensor may be a tied one under an older name, as GPT-NeoX's head is.
    renamed = isinstance(stored, StoredCheckpoint) and stored.has_other_than(saved)
    if not renamed and all(any(name in checkpoint for name in aliases) for aliases in groups):
        groups = [group for aliases in groups for group in _as_stored(aliases, checkpoint)]
    else:
        groups, take = _converted(module, stored)
        take = _merging(merged, groups, take) if merged else take

    device = builder.ops.constant(filled("origin", 0, 1)).device
    # The largest first, while memory is still free for its copy.
    for aliases in sorted(groups, key=lambda aliases: -saved[aliases[0]].numel()):
        empty = saved[aliases[0]]
        weight = take(
            next((name for name in aliases if name in checkpoint), aliases[0]), *empty.shape
        )
        if isinstance(empty, nn.Parameter):
            value: torch.Tensor = nn.Parameter(builder.ops.constant(weight), requires_grad=False)
        else:
            value = weight.read().to(empty.dtype, copy=True)
        for name in aliases:
            checkpoint.discard(name)
            owner, _, attribute = paths[name].rpartition(".")
            setattr(module.get_submodule(owner), attribute, value)
    module.to(device)
    return device


def _tensors(module: Any) -> dict[str, torch.Tensor]:
    """The module's tensors, by their names in a `Checkpoint`."""
    tensors = module.state_dict(keep_vars=True)
    return {name.replace("language_model.", "", 1): tensor for name, tensor in tensors.items()}


def _aliases(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """The names of each tensor. Tied parameters have several."""
    names: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    return list(names.values())


def _as_stored(aliases: list[str], checkpoint: Checkpoint) -> list[list[str]]:
    """As in transformers, a stored head that differs from the embedding overrides the tie."""
    first = next(name for name in aliases if name in checkpoint)
    apart = [name for name in aliases if checkpoint.differ(first, name)]
    return [[name for name in aliases if name not in apart], *([name] for name in apart)]


def _merging(
    merged: MergedCheckpoint, groups: list[list[str]], take: Callable[..., Weight]
) -> Callable[..., Weight]:
    tied = (name for aliases in groups if len(aliases) > 1 for name in aliases)
    if name := next(filter(merged.changes, tied), None):
        raise merged.adapter.error(f"changes {name}, which is tied in this model", MERGE_WITH_PEFT)
    return lambda name, *shape: merged.merged(name, take(name, *shape))


def _converted(
    module: Any, checkpoint: Checkpoint
) -> tuple[list[list[str]], Callable[..., Weight]]:
    """For a checkpoint that transformers renames or merges as it loads. This does not stream."""
    assert isinstance(checkpoint, StoredCheckpoint), "random weights have every name"
    repository = checkpoint.repository
    if method := stored_format(repository):
        raise ModelError(
            f"{repository.name} is stored quantized ({method}), which is not implemented for a "
            "model whose tensors transformers renames or merges. Use its unquantized checkpoint."
        )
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
    if unexpected := [
        name for name in report["unexpected_keys"] if not name.startswith(OTHER_HEADS)
    ]:
        raise checkpoint.mismatch(f"have {min(unexpected)}, which the model does not use")
    checkpoint.discard_rest()
    wanted = _tensors(module)
    tensors = {name: tensor for name, tensor in _tensors(loaded).items() if name in wanted}

    def take(name: str, *shape: int) -> Weight:
        return Weight(name=name, shape=shape, read=lambda: tensors.pop(name).detach())

    return _aliases(tensors), take
