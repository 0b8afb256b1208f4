"""The `openvino` platform. Only its factories load OpenVINO and torch."""

from types import MappingProxyType
from typing import Any

from engine.contract import (
    AttentionBackend,
    Capabilities,
    Compiler,
    Config,
    Host,
    MemoryEstimate,
    ModelSpec,
    Option,
    PlatformInterface,
    Probe,
    Worker,
    WorkerConfig,
    hookimpl,
)
from engine_openvino import _capabilities, _memory, _probe

__all__ = ["OpenVinoPlatform", "engine_platform"]

_DEVICE_HELP = "CPU; GPU, which prefers a discrete card; or one GPU, such as GPU.1."


class OpenVinoPlatform(PlatformInterface):
    accelerator = False
    options = MappingProxyType({"device": Option(default="CPU", help=_DEVICE_HELP)})

    def probe(self, host: Host) -> Probe:
        return _probe.probe_host(host)

    def capabilities(self, probe: Probe, model: ModelSpec, config: Config) -> Capabilities:
        return _capabilities.capabilities_for(_probe.cpu_of(probe), model, config)

    def refine_memory_estimate(self, config: WorkerConfig, plain: MemoryEstimate) -> MemoryEstimate:
        return _memory.refine_estimate(config, plain)

    def create_worker(self, config: WorkerConfig) -> Worker:
        from engine_openvino._worker import OpenVinoWorker

        return OpenVinoWorker(config, self.create_attention(config), self.create_compiler(config))

    def create_attention(self, config: WorkerConfig) -> AttentionBackend[Any, Any, Any]:
        from engine_openvino._attention import PagedAttention

        return PagedAttention(config)

    def create_compiler(self, config: WorkerConfig) -> Compiler:
        from engine_openvino._compiler import OpenVinoCompiler

        return OpenVinoCompiler(config)


@hookimpl
def engine_platform() -> PlatformInterface:
    return OpenVinoPlatform()
