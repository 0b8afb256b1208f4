"""The `rocm` platform: AMD GPUs. Only its factories load torch and Triton."""

from dataclasses import replace

from engine.contract import Host, MemoryEstimate, PlatformInterface, Probe, WorkerConfig, hookimpl
from engine_rocm import _probe
from engine_triton import TritonPlatform

__all__ = ["RocmPlatform", "engine_platform"]


class RocmPlatform(TritonPlatform):
    _simulated_architecture = "gfx942"

    def probe(self, host: Host) -> Probe:
        return _probe.probe(host)

    def refine_memory_estimate(self, config: WorkerConfig, plain: MemoryEstimate) -> MemoryEstimate:
        estimate = super().refine_memory_estimate(config, plain)
        shared = any(map(_probe.shares_host_memory, config.probe.devices))
        return replace(estimate, device_bytes=None) if shared else estimate


@hookimpl
def engine_platform() -> PlatformInterface:
    return RocmPlatform()
