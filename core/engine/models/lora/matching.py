"""The part of an adapter that concerns a model as it is run."""

import re
from collections.abc import Set

from engine.contract import Feature
from engine.models.definition import Definition
from engine.models.lora.adapter import Adapter, Change
from engine.models.lora.names import tensor_key

OTHER_BASE = "Check that it was trained on this model."

_TOWER = re.compile("vision|visual|audio|multi_modal|connector")


def changes_by_key(
    adapter: Adapter, definition: Definition, features: Set[Feature]
) -> dict[str, tuple[str, Change]]:
    """By `tensor_key`, each with its name in the adapter. It leaves out towers that do not run."""
    found: dict[str, tuple[str, Change]] = {}
    for name, change in adapter.changes().items():
        key = tensor_key(name, definition.aliases)
        if key.startswith(definition.unused) and _TOWER.search(key):
            runs = Feature.INPUT_EMBEDDINGS in features and "audio" not in key
            # Training on text alone leaves a tower's `lora_B` at zero.
            if runs and (change.full or (change.update and change.update.b.read().any())):
                raise adapter.error(
                    f"changes the vision tower ({name}), which is not implemented",
                    "For text alone, add --language-model-only. For images, merge it with peft.",
                )
        elif found.setdefault(key, (name, change))[0] != name:
            raise adapter.error(f"has both {name} and {found[key][0]}", "Save it again.")
    return found
