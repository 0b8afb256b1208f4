"""The `cuda` platform: NVIDIA GPUs. Only its factories load torch and Triton."""

from engine.contract import Host, PlatformInterface, Probe, hookimpl
from engine_cuda import _probe
from engine_triton import TritonPlatform

__all__ = ["CudaPlatform", "engine_platform"]


class CudaPlatform(TritonPlatform):
    _simulated_architecture = "sm_90"

    def probe(self, host: Host) -> Probe:
        return _probe.probe(host)


@hookimpl
def engine_platform() -> PlatformInterface:
    return CudaPlatform()
