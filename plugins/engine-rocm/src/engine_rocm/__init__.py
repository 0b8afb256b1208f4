"""The `rocm` platform: AMD GPUs. Only its factories load torch and Triton."""

from engine.contract import Host, PlatformInterface, Probe, hookimpl
from engine_rocm import _probe
from engine_triton import TritonPlatform

__all__ = ["RocmPlatform", "engine_platform"]


class RocmPlatform(TritonPlatform):
    _simulated_architecture = "gfx942"

    def probe(self, host: Host) -> Probe:
        return _probe.probe(host)


@hookimpl
def engine_platform() -> PlatformInterface:
    return RocmPlatform()
