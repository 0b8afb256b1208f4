"""Only the factories load torch, and only a started worker loads the SDK."""

from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from engine import sdk
from engine.contract import (
    AttentionBackend,
    Capabilities,
    Compiler,
    Config,
    Device,
    Host,
    MemoryEstimate,
    ModelSpec,
    Option,
    PlatformInterface,
    Probe,
    Status,
    Worker,
    WorkerConfig,
)
from engine_ascend import _capabilities, _probe

if TYPE_CHECKING:
    from engine_ascend._device import NpuDevice


class AscendPlatform(PlatformInterface):
    options = MappingProxyType(
        {
            "graphs": Option(
                default="false",
                choices=("false", "true"),
                help="capture decode steps as NPU graphs",
            )
        }
    )

    def probe(self, host: Host) -> Probe:
        return _probe.probe(host)

    def probe_simulation(self, host: Host) -> Probe:
        return Probe(
            status=Status.READY,
            devices=tuple(
                Device(name="Simulated Ascend NPU", index=index, architecture="simulated")
                for index in range(2)
            ),
            versions={name: version for name, version in host.packages.items() if name == "torch"},
        )

    def capabilities(self, probe: Probe, model: ModelSpec, config: Config) -> Capabilities:
        return _capabilities.capabilities(model, config)

    def refine_memory_estimate(self, config: WorkerConfig, plain: MemoryEstimate) -> MemoryEstimate:
        return plain if config.simulate else _capabilities.refine_estimate(config, plain)

    def create_worker(self, config: WorkerConfig) -> Worker:
        from engine_ascend._ops import NpuOps

        device = _device_for(config)
        return sdk.TorchWorker(
            device, self.create_attention(config), self.create_compiler(config), ops=NpuOps(device)
        )

    def create_attention(self, config: WorkerConfig) -> AttentionBackend[Any, Any, Any]:
        from engine_ascend._attention import NpuAttention

        return NpuAttention(_device_for(config))

    def create_compiler(self, config: WorkerConfig) -> Compiler:
        from engine_ascend._graphs import NpuGraphCompiler

        return NpuGraphCompiler(_device_for(config))


def _device_for(config: WorkerConfig) -> "NpuDevice":
    from engine_ascend._device import NpuDevice

    return NpuDevice(config)
