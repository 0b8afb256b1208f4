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
    DType,
    Feature,
    Host,
    MemoryEstimate,
    ModelSpec,
    PlatformInterface,
    Probe,
    Status,
    Worker,
    WorkerConfig,
)
from engine_neuron import _buckets, _memory, _probe, _ranks, _stacks

if TYPE_CHECKING:
    from engine_neuron._device import NeuronDevice

_CHIP_DTYPES: tuple[DType, ...] = ("bfloat16", "float16", "float32")
# Most CPUs only emulate 16-bit arithmetic.
_SIMULATED_DTYPES: tuple[DType, ...] = ("float32", "bfloat16", "float16")
_FEATURES = frozenset(
    {
        Feature.EXPERTS,
        Feature.TENSOR_PARALLEL,
        Feature.PRIMITIVES,
        Feature.ROUTED_EXPERTS,
        Feature.LATENT_ATTENTION,
        Feature.ATTENTION_SINKS,
        Feature.CACHE_GROUPS,
        Feature.ROPE_POSITIONS,
        Feature.CAUSAL_CONV,
        Feature.GATED_DELTA_RULE,
        Feature.SELECTIVE_SCAN,
        Feature.POOLING,
        Feature.INPUT_EMBEDDINGS,
    }
)


class NeuronPlatform(PlatformInterface):
    options = MappingProxyType(_buckets.OPTIONS)

    def probe(self, host: Host) -> Probe:
        return _probe.probe(host)

    def probe_simulation(self, host: Host) -> Probe:
        return Probe(
            status=Status.READY,
            devices=tuple(Device(name="Simulated NeuronCore", index=index) for index in range(2)),
            versions={
                name: host.packages[name]
                for name in ("torch", "torch-xla")
                if name in host.packages
            },
        )

    def capabilities(self, probe: Probe, model: ModelSpec, config: Config) -> Capabilities:
        environments = _ranks.environments(probe, config)
        buckets = _buckets.buckets(model, config)
        _buckets.check_fit(buckets, model, config, probe)
        return Capabilities(
            dtypes=_SIMULATED_DTYPES if config.simulate else _CHIP_DTYPES,
            block_size=32,
            buckets=buckets,
            static_shapes=True,
            mixed_batches=False,
            features=_FEATURES,
            environments=environments,
            # Only for the rendezvous: on a chip, collectives are part of the graph.
            collective_backend="gloo",
            ray_resource=None if config.simulate else "neuron_cores",
            default_max_model_len=_buckets.default_context(config),
        )

    def refine_memory_estimate(self, config: WorkerConfig, plain: MemoryEstimate) -> MemoryEstimate:
        return plain if config.simulate else _memory.refine_estimate(config, plain)

    def create_worker(self, config: WorkerConfig) -> Worker:
        from engine_neuron._ops import NeuronRecurrence

        device = _device_for(config)
        return sdk.TorchWorker(
            device,
            self.create_attention(config),
            self.create_compiler(config),
            ops=device.ops(),
            # On the host: the chip would need a graph for each way of sampling.
            sampler=sdk.Sampler(sdk.TorchDevice(config)),
            recurrence=NeuronRecurrence(device),
        )

    def create_attention(self, config: WorkerConfig) -> AttentionBackend[Any, Any, Any]:
        from engine_neuron._attention import StaticAttention

        return StaticAttention(_device_for(config))

    def create_compiler(self, config: WorkerConfig) -> Compiler:
        return _device_for(config).compiler()


def _device_for(config: WorkerConfig) -> "NeuronDevice":
    from engine_neuron._dynamo import LiteDevice, SimulatedDevice
    from engine_neuron._xla import XlaDevice

    if _stacks.uses_lazy_xla(config.probe, config):
        return XlaDevice(config)
    return SimulatedDevice(config) if config.simulate else LiteDevice(config)
