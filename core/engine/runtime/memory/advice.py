"""What to advise once memory has run out: only flags that this platform and model take."""

from contextlib import suppress

from engine._errors import ConfigError
from engine.contract import Feature, WorkerConfig
from engine.models.sharding import check_divides


def smaller_model(config: WorkerConfig) -> str:
    capabilities, choices = config.capabilities, []
    if Feature.TENSOR_PARALLEL in capabilities.features and _can_split_further(config):
        choices.append("a higher --tensor-parallel-size")
    narrow = [dtype for dtype in capabilities.dtypes if dtype != "float32"]
    if config.dtype == "float32" and narrow:
        choices.append(f"--dtype {narrow[0]}")
    quantization = {None: "int8", "int8": "int4"}.get(config.quantization)
    if quantization in capabilities.quantizations and not _runs_torch_code(config):
        choices.append(f"--quantization {quantization}")
    flags = f"{', '.join(choices)} or " if choices else ""
    return f"Stop other programs that hold memory, or use {flags}a smaller model."


def _can_split_further(config: WorkerConfig) -> bool:
    if config.simulate or _runs_torch_code(config):
        return False
    for factor in range(2, len(config.probe.devices) // config.world_size + 1):
        with suppress(ConfigError):
            check_divides(config.model, factor)
            return True
    return False


def _runs_torch_code(config: WorkerConfig) -> bool:
    return Feature.TORCH_MODULES in config.model.requires
