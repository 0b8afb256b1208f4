"""The `cpu` platform: the default, and the reference for all others."""

from dataclasses import replace
from typing import Any

from engine import sdk
from engine.contract import (
    AttentionBackend,
    Capabilities,
    Compiler,
    Config,
    Device,
    Feature,
    Host,
    MemoryEstimate,
    ModelSpec,
    PlatformInterface,
    Probe,
    Status,
    Worker,
    WorkerConfig,
    hookimpl,
)

# Python, torch and a tokenizer.
_RUNTIME_BYTES = 340 << 20
# The copies of the logits that the sampler makes while it scores a prompt.
_SAMPLER_COPIES = 2
_FEATURES = frozenset(
    {
        Feature.OVERLAP,
        Feature.EXPERTS,
        Feature.TENSOR_PARALLEL,
        Feature.TORCH_MODULES,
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
        Feature.BIDIRECTIONAL_ATTENTION,
        Feature.INPUT_EMBEDDINGS,
        Feature.LORA,
    }
)


class CpuPlatform(PlatformInterface):
    accelerator = False

    def probe(self, host: Host) -> Probe:
        if "torch" not in host.packages:
            return Probe(
                status=Status.UNUSABLE, reason="torch is not installed", remedy="pip install torch"
            )
        return Probe(
            status=Status.READY,
            devices=(Device(name="CPU"),),
            versions={"torch": host.packages["torch"]},
        )

    def capabilities(self, probe: Probe, model: ModelSpec, config: Config) -> Capabilities:
        # float32 comes first: most CPUs have no 16-bit arithmetic, and emulating it is slower.
        return Capabilities(
            dtypes=("float32", "bfloat16", "float16"),
            block_size=16,
            features=_FEATURES,
        )

    def refine_memory_estimate(self, config: WorkerConfig, plain: MemoryEstimate) -> MemoryEstimate:
        width = config.model.output_size or config.model.vocab_size
        sampler = _SAMPLER_COPIES * config.max_logit_rows * width * 4
        return replace(plain, working_bytes=plain.working_bytes + sampler + _RUNTIME_BYTES)

    def create_worker(self, config: WorkerConfig) -> Worker:
        from engine.cpu._ops import ops_for

        device = sdk.TorchDevice(config)
        attention, compiler = self.create_attention(config), self.create_compiler(config)
        return sdk.TorchWorker(device, attention, compiler, ops=ops_for(device))

    def create_attention(self, config: WorkerConfig) -> AttentionBackend[Any, Any, Any]:
        return sdk.ReferenceAttention(sdk.TorchDevice(config))

    def create_compiler(self, config: WorkerConfig) -> Compiler:
        return sdk.EagerCompiler()


@hookimpl
def engine_platform() -> PlatformInterface:
    return CpuPlatform()
