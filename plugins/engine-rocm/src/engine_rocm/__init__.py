"""The `rocm` platform: AMD GPUs. Only its factories load torch and Triton."""

from dataclasses import replace

from engine.contract import (
    Capabilities,
    Config,
    Host,
    MemoryEstimate,
    ModelSpec,
    PlatformInterface,
    Probe,
    WorkerConfig,
    hookimpl,
)
from engine_rocm import _probe
from engine_triton import TritonPlatform

__all__ = ["RocmPlatform", "engine_platform"]

# Unless scratch memory is kept between launches, RCCL does not start on gfx942 and gfx950 with
# older firmware, and small collectives are slow on gfx90a.
_KEEP_SCRATCH = frozenset({"gfx90a", "gfx942", "gfx950"})


class RocmPlatform(TritonPlatform):
    _simulated_architecture = "gfx942"

    def probe(self, host: Host) -> Probe:
        return _probe.probe(host)

    def capabilities(self, probe: Probe, model: ModelSpec, config: Config) -> Capabilities:
        shared = super().capabilities(probe, model, config)
        architectures = {device.architecture for device in probe.devices}
        if config.world_size == 1 or not architectures & _KEEP_SCRATCH:
            return shared
        environments = ({**each, "HSA_NO_SCRATCH_RECLAIM": "1"} for each in shared.environments)
        return replace(shared, environments=tuple(environments))

    def refine_memory_estimate(self, config: WorkerConfig, plain: MemoryEstimate) -> MemoryEstimate:
        estimate = super().refine_memory_estimate(config, plain)
        shared = any(map(_probe.shares_host_memory, config.probe.devices))
        return replace(estimate, device_bytes=None) if shared else estimate


@hookimpl
def engine_platform() -> PlatformInterface:
    return RocmPlatform()
