"""Predicts each weight's format from `quantization_config`, before any download.

Only the tensors tell for certain, so this is used for memory estimates alone.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import translate
from typing import Any

from engine.contract import CodeType, PackedFormat
from engine.models.checkpoints.quantized.scheme import Config, find_config, read_scheme
from engine.models.checkpoints.repository import Repository

_IGNORE_KEYS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
_IN_A_LAYER = re.compile(r"(^|\.)(layers|h)\.\d+\.")
_NEVER_QUANTIZED = re.compile(r"\.(gate|router|shared_expert_gate|conv1d|conv)\.|bias$")
# A group of 0 stands for a whole row.
_FP8 = PackedFormat(codes="e4m3", group_size=0, scale_type="float32")
_NVFP4 = PackedFormat(codes="e2m1", group_size=16, scale_type="e4m3")
_MXFP4 = PackedFormat(codes="e2m1", group_size=32, scale_type="e8m0")


@dataclass(frozen=True)
class ExpectedFormats:
    format: PackedFormat
    ignored: tuple[str, ...] = ()
    """Regular expressions for the modules that were left unquantized."""
    only_experts: bool = False

    def of(self, name: str, shape: tuple[int, ...]) -> PackedFormat | None:
        if len(shape) < 2 or not _IN_A_LAYER.search(name) or _NEVER_QUANTIZED.search(name):
            return None
        module = name.removesuffix(".weight")
        if self.only_experts and ".experts." not in name:
            return None
        if any(re.search(pattern, module) for pattern in self.ignored):
            return None
        size = self.format.group_size
        return replace(self.format, group_size=size if size and not shape[-1] % size else shape[-1])


def expected_formats(repository: Repository) -> ExpectedFormats | None:
    """None for a checkpoint whose weights are not quantized."""
    if (scheme := read_scheme(repository)) is None:
        return None
    config = find_config(repository) or {}
    config = config.get("quantization", config) if scheme.method == "modelopt" else config
    if (format := _FORMATS[scheme.method](config)) is None:
        return None
    names = [name for key in _IGNORE_KEYS for name in _listed(config.get(key))]
    return ExpectedFormats(format, _patterns(names), only_experts=scheme.method == "mxfp4")


def _listed(names: Any) -> list[str]:
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _patterns(names: list[str]) -> tuple[str, ...]:
    """A name is a regular expression after `re:`, or else a glob over parts of a module's name."""
    plain, patterns = [], []
    for name in (name.replace("language_model.", "", 1) for name in names):
        if name.startswith("re:"):
            with suppress(re.error):
                patterns.append(re.compile(name.removeprefix("re:")).pattern)
        else:
            plain.append(translate(name).removesuffix(r"\Z").removesuffix(r"\z"))
    return (*patterns, *([rf"(^|\.)({'|'.join(plain)})(\.|$)"] if plain else []))


def _integers(bits: int, group_size: Any, symmetric: bool, permuted: bool = False) -> PackedFormat:
    codes: CodeType = "uint4" if bits == 4 else "uint8"
    return PackedFormat(
        codes=codes,
        group_size=group_size if isinstance(group_size, int) and group_size > 0 else 0,
        scale_type="float16",
        shift="symmetric" if symmetric else "zero_points",
        permuted=permuted,
    )


def _awq(config: Config) -> PackedFormat:
    return _integers(4, config.get("group_size", config.get("q_group_size", 128)), symmetric=False)


def _gptq(config: Config) -> PackedFormat:
    size, symmetric = config.get("group_size"), config.get("sym", True)
    permuted = bool(config.get("desc_act")) and not config.get("static_groups") and size != -1
    return _integers(config["bits"], size, symmetric, permuted)


def _fp8(config: Config) -> PackedFormat:
    return replace(_FP8, group_size=128) if config.get("weight_block_size") else _FP8


def _compressed_tensors(config: Config) -> PackedFormat | None:
    groups = (group.get("weights") for group in (config.get("config_groups") or {}).values())
    # With several groups, the fewest bits usually belong to most weights, such as the experts.
    weights = min(filter(None, groups), key=lambda item: item.get("num_bits", 8), default=None)
    if weights is None:
        return None
    bits, size = weights.get("num_bits", 8), weights.get("group_size")
    if weights.get("type", "int") == "int":
        permuted = weights.get("actorder") in ("group", True)
        return _integers(bits, size, weights.get("symmetric", True), permuted)
    if bits == 8:
        return replace(_FP8, group_size=128) if weights.get("block_structure") else _FP8
    return _MXFP4 if size == _MXFP4.group_size else _NVFP4


def _modelopt(config: Config) -> PackedFormat | None:
    layers = [config, *(config.get("quantized_layers") or {}).values()]
    algorithms = " ".join(str(layer.get("quant_algo")) for layer in layers)
    return _NVFP4 if "NVFP4" in algorithms else _FP8 if "FP8" in algorithms else None


_FORMATS: dict[str, Callable[[Config], PackedFormat | None]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mxfp4": lambda config: _MXFP4,
}
