"""Matches the names in an adapter with those of a model's tensors."""

import re
from collections.abc import Iterable

_PEFT_PREFIX = "base_model.model."
# `default` is the adapter's name, which a state dict has if it was saved without PEFT's help.
_MATRIX = re.compile(r"(.+)\.(lora_(?:embedding_)?[AB])(?:\.default)?(?:\.weight)?")
# They depend on the class that was trained: with a head or without, alone or beside a tower.
_WRAPPERS = re.compile(r"^((model|language_model|text_model|transformer|backbone|bert|roberta)\.)+")


def parse_tensor_name(name: str) -> tuple[str, str | None]:
    """The model's tensor, and this one's role: `lora_A` or the like, `base_layer` or `full`."""
    name = name.removeprefix(_PEFT_PREFIX)
    if found := _MATRIX.fullmatch(name):
        return f"{found[1]}.weight", found[2]
    if ".lora_" in name:
        return name, None
    return name.replace(".base_layer.", "."), "base_layer" if ".base_layer." in name else "full"


def tensor_key(name: str, aliases: Iterable[tuple[str, str]]) -> str:
    """The same for all spellings of a tensor's name. `aliases` are the definition's."""
    for ours, other in aliases:
        name = name.replace(other, ours)
    return _WRAPPERS.sub("", name)
