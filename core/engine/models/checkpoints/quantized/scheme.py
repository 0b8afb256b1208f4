"""A model's `quantization_config`, checked before any weight is downloaded."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from engine._errors import ModelError
from engine.models.checkpoints.repository import DownloadError, Repository

Config = Mapping[str, Any]
Method = Literal["awq", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4"]

CONFIG_KEYS = ("quantization_config", "compression_config")
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
)
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4")


@dataclass(frozen=True)
class Scheme:
    """The settings that the tensors' names and shapes do not reveal."""

    method: Method
    integer_bits: frozenset[int] = frozenset()
    """The integer widths that a compressed-tensors checkpoint uses."""
    blocks: tuple[tuple[int, int], ...] = ()
    """The possible shapes of a block that shares a scale, as in block FP8."""
    group_size: int | None = None
    """GPTQ's, for a file without `g_idx`."""
    zero_points_less_one: bool = False


class _UnsupportedVariant(Exception):
    """A method or setting that is not implemented."""


def read_scheme(repository: Repository) -> Scheme | None:
    """None for a checkpoint that is not quantized."""
    try:
        if not (config := find_config(repository)):
            return None
        method = str(config.get("quant_method") or _unnamed_method(config)).lower()
        if method not in _METHODS:
            raise _UnsupportedVariant(method[:40])
        return _METHODS[method](config)
    except _UnsupportedVariant as variant:
        raise ModelError(
            f"{repository.name} is stored quantized as {variant}, which is not implemented. Use "
            "a checkpoint in GGUF, AWQ, GPTQ, FP8, MXFP4, NVFP4 or compressed-tensors, or an "
            "unquantized one."
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"The quantization_config of {repository.name} is not valid "
            f"({type(error).__name__}: {error!s:.100}). Download or copy it again."
        ) from error


def find_config(repository: Repository) -> Config | None:
    whole = repository.read_json("config.json") or {}
    for config in (whole, whole.get("text_config")):
        for key in CONFIG_KEYS:
            if isinstance(config, dict) and config.get(key):
                return dict(config[key])
    # Without it, quantized tensors are still refused once they are seen.
    with suppress(DownloadError):
        if config := repository.read_json("hf_quant_config.json"):
            return {"quant_method": "modelopt", **config}
    return None


def _unnamed_method(config: Config) -> str:
    if "quant_algo" in config:
        return "modelopt"
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    return "mlx" if "bits" in config else "a method without a name"


def _require(method: str, name: str, value: object, *implemented: object) -> None:
    if value not in implemented:
        raise _UnsupportedVariant(f"{method} with {name} = {value!r:.60}")


def _block(sizes: Any) -> tuple[int, int]:
    rows, columns = map(int, sizes.split("x") if isinstance(sizes, str) else sizes)
    if min(rows, columns) < 1:
        raise ValueError(f"a block cannot be {sizes}")
    return rows, columns


def _awq(config: Config) -> Scheme:
    _require("AWQ", "bits", config.get("bits", config.get("w_bit", 4)), 4)
    for key in ("version", "format", "checkpoint_format"):
        _require("AWQ", key, str(config.get(key) or "gemm").lower(), "gemm")
    if config.get("backend") == "llm-awq":
        raise _UnsupportedVariant("AWQ in the layout of llm-awq")
    return Scheme("awq")


def _gptq(config: Config) -> Scheme:
    for settings in (config, *(config.get("dynamic") or {}).values()):
        _require("GPTQ", "bits", (settings or {}).get("bits", config["bits"]), 4, 8)
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    _require("GPTQ", "checkpoint_format", layout, "gptq", "gptq_v2")
    _require("GPTQ", "pack_dtype", config.get("pack_dtype"), None, "int32")
    for key in ("is_marlin_format", "adapter", "rotation"):
        _require("GPTQ", key, config.get(key), None, False)
    size = int(config.get("group_size", -1))
    return Scheme(
        "gptq", group_size=size if size > 0 else None, zero_points_less_one=layout == "gptq"
    )


def _fp8(config: Config) -> Scheme:
    _require("FP8", "fmt", config.get("fmt"), None, "e4m3", "float8_e4m3fn")
    block = config.get("weight_block_size")
    return Scheme("fp8", blocks=(_block(block),) if block else ())


def _compressed_tensors(config: Config) -> Scheme:
    name = "compressed-tensors"
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    _require(name, "the sparsity format", sparsity, "dense")
    if (config.get("transform_config") or {}).get("config_groups"):
        raise _UnsupportedVariant(f"{name} with rotations (transform_config)")
    bits, blocks = set(), []
    for group in (config.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        _require(name, "format", group.get("format") or config.get("format"), *_COMPRESSED_FORMATS)
        kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        _require(name, "weights", kind, "int4", "int8", "float4", "float8")
        _require(name, "sub_block_structure", weights.get("sub_block_structure"), None)
        if kind.startswith("int"):
            bits.add(weights.get("num_bits", 8))
        else:
            _require(f"{name} in {kind}", "symmetric", weights.get("symmetric", True), True)
        if block := weights.get("block_structure"):
            blocks.append(_block(block))
    return Scheme("compressed-tensors", integer_bits=frozenset(bits), blocks=tuple(blocks))


def _modelopt(config: Config) -> Scheme:
    settings = config.get("quantization", config)
    mixed = settings.get("quant_algo") == "MIXED_PRECISION"
    for layer in settings.get("quantized_layers", {}).values() if mixed else [settings]:
        # None: only the KV cache was calibrated.
        _require("ModelOpt", "quant_algo", layer.get("quant_algo"), None, *_MODELOPT_ALGORITHMS)
    return Scheme("modelopt", blocks=((128, 128),))  # No key states the size of FP8's blocks.


_METHODS: dict[str, Callable[[Config], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "compressed_tensors": _compressed_tensors,
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed"), _modelopt),
    "mxfp4": lambda config: Scheme("mxfp4"),
}
