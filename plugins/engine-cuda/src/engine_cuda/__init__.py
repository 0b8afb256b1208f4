"""The `cuda` platform: NVIDIA GPUs. Only its factories load torch and Triton."""

from dataclasses import replace

from engine.contract import Host, MemoryEstimate, PlatformInterface, Probe, WorkerConfig, hookimpl
from engine_cuda import _memory, _probe
from engine_triton import TritonPlatform

__all__ = ["CudaPlatform", "engine_platform"]


class CudaPlatform(TritonPlatform):
    _simulated_architecture = "sm_90"

    def probe(self, host: Host) -> Probe:
        return _probe.probe(host)

    def refine_memory_estimate(self, config: WorkerConfig, plain: MemoryEstimate) -> MemoryEstimate:
        estimate = super().refine_memory_estimate(config, plain)
        if config.simulate or not (size := _memory.nominal_bytes(config.probe.devices)):
            return estimate
        caveat = (
            "The GPU's memory is the nominal size for its name. With ECC or MIG it has less: "
            "give what nvidia-smi shows as --device-memory."
        )
        return replace(estimate, device_bytes=size, caveat=caveat)


@hookimpl
def engine_platform() -> PlatformInterface:
    return CudaPlatform()
