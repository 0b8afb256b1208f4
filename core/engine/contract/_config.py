"""The user's settings, as a plugin receives them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from engine.contract._capabilities import Capabilities, DType
from engine.contract._model import ModelSpec
from engine.contract._probe import Probe


@dataclass(frozen=True, kw_only=True)
class Config:
    """What the user asked for."""

    dtype: DType | None = None
    """None leaves the choice to the platform."""
    quantization: str | None = None
    """`int8` or `int4`: what `Ops.matrix` rounds weights to. Core refuses an undeclared one."""
    kv_cache_dtype: str | None = None
    """A `DType`, `int8` or, since 1.1, `fp8_e4m3` or `fp8_e5m2`; None follows `dtype`. Core
    refuses an undeclared one."""
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    memory_utilization: float = 0.9
    """The share of the device's memory that weights, activations and cache may fill."""
    enforce_eager: bool = False
    """Capture no optional graphs. A platform that has none may accept this and change nothing."""
    simulate: bool = False
    """Run without the device. Set only for a platform that has `SupportsSimulation`."""
    world_size: int = 1
    """The ranks that the model is split over. Core refuses more than 1 unless declared."""
    options: Mapping[str, str] = field(default_factory=dict)
    """A checked value for each of `PlatformInterface.options`, defaults filled in."""


@dataclass(frozen=True, kw_only=True)
class WorkerConfig(Config):
    """What one worker runs with: the request, and all that was decided from it."""

    dtype: DType
    model: ModelSpec
    probe: Probe
    capabilities: Capabilities
    max_logit_rows: int
    """No batch asks for more rows of logits."""
    cache_dir: Path
    """Where compiled artifacts are kept between runs. It may not exist yet."""
    rank: int = 0
    device_index: int = 0
    """This rank's place in `Probe.devices`."""
    rendezvous: str | None = None
    """With several ranks: the `init_method` of `torch.distributed`."""
