"""Leaves out layers that only repeat others, so that a 70B model is checked in minutes."""

import json
import re
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from engine.contract import Feature
from engine_conformance._core_models import Block, Decoder, Definition, defined, with_blocks

# Two, so that one layer's cache or weights can be mistaken for another's.
_MIN_LAYERS = 2
# The kinds of MLP in transformers' class are not known, and experts often begin in the fourth.
_MIN_UNKNOWN_LAYERS = 4
_NUMBER = re.compile(r"(?:(?<=layers\.)|(?<=index=))\d+")


def with_fewer_layers(model: Definition, folder: Path) -> tuple[Definition, str]:
    """Also returns which layers are kept, for the report. Every shape stays as it is."""
    total, spec = len(model.spec.layers), model.spec
    if isinstance(model, Decoder):
        layers = [list(blocks) for _, blocks in groupby(model.blocks, key=_layer_number)]
        total, kept = len(layers), _one_of_each([_NUMBER.sub("", repr(layer)) for layer in layers])
        model = with_blocks(model, [block for index in kept for block in layers[index]])
    elif Feature.TORCH_MODULES in spec.requires:
        needed = 1 + max(spec.layers.index(layer) for layer in spec.layers)
        count = min(total, max(needed, _MIN_UNKNOWN_LAYERS))
        model = _first_layers(vars(model)["settings"], count, folder)
        kept = list(range(len(model.spec.layers)))
    else:
        kept = list(range(min(total, _MIN_LAYERS)))
        model = replace(model, spec=replace(spec, layers=spec.layers[: len(kept)]))
    if len(kept) == total:
        return model, "all layers"
    return model, f"only layers {', '.join(map(str, kept))} of {total}"


def _layer_number(block: Block) -> list[str]:
    return _NUMBER.findall(repr(block.layer))[:1]


def _one_of_each(kinds: list[str]) -> list[int]:
    firsts = {kinds.index(kind) for kind in kinds}
    repeats = [index for index in range(len(kinds)) if index not in firsts]
    return sorted([*firsts, *repeats[: max(0, _MIN_LAYERS - len(firsts))]])


def _first_layers(config_json: str, count: int, folder: Path) -> Definition:
    """transformers' class is built from a config.json, so it gets a shorter one."""
    settings = json.loads(config_json)
    text = settings.get("text_config", settings)
    key = next((k for k in ("num_hidden_layers", "n_layer", "num_layers") if k in text), None)
    if key:
        lists = [name for name, x in text.items() if isinstance(x, list) and len(x) == text[key]]
        text |= {name: text[name][:count] for name in lists} | {key: count}
    (folder / "config.json").write_text(json.dumps(settings))
    return defined(settings, str(folder))
