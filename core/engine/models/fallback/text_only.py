"""A multimodal model's own class, without the parts that text never reaches."""

from typing import Any

from torch import nn


def drop_towers(module: Any) -> tuple[str, ...]:
    """Removes all but the decoder and the head, and gives the names of what it removed."""
    return tuple(_drop_around(module, (module.get_decoder(), module.get_output_embeddings())))


def _drop_around(parent: nn.Module, kept: tuple[nn.Module, ...]) -> list[str]:
    if parent in kept:
        return []
    dropped = [name for name, _ in parent.named_parameters(recurse=False)]
    for name in dropped:
        setattr(parent, name, None)
    for name, child in list(parent.named_children()):
        if any(part in kept for part in child.modules()):
            dropped += _drop_around(child, kept)
        else:
            setattr(parent, name, None)
            dropped.append(f"{name}.")
    return dropped
