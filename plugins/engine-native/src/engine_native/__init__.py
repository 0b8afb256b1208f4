"""The `native` platform: a whole step in C++, on any CPU. Only its factories load the kernels."""

from types import MappingProxyType
from typing import Any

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
    Option,
    PackedSupport,
    PlatformInterface,
    Probe,
    Status,
    Unsupported,
    Worker,
    WorkerConfig,
    hookimpl,
)
from engine_native import _estimate

__all__ = ["NativePlatform", "engine_platform"]

# kBlockTokens of csrc/kernels.h
_BLOCK_SIZE = 32
_MAX_THREADS = 1024
_ISAS = ("auto", "avx512_bf16", "avx512", "avx2", "neon", "portable")
_FEATURES = frozenset(
    {
        Feature.OVERLAP,
        Feature.EXPERTS,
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
# Groups are whole chunks or half chunks of columns: see `Layout` in csrc/matrix.h.
_PACKED = (
    PackedSupport(
        codes=("uint4", "uint5", "uint8"), group_multiple=32, offsets=True, permuted=True
    ),
    PackedSupport(codes=("uint6", "e2m1", "e4m3"), group_multiple=16, offsets=True, permuted=True),
)


class NativePlatform(PlatformInterface):
    accelerator = False
    options = MappingProxyType(
        {
            "isa": Option(default="auto", help="The instruction set.", choices=_ISAS),
            "threads": Option(default="auto", help="The number of compute threads."),
        }
    )

    def probe(self, host: Host) -> Probe:
        if "torch" not in host.packages:
            return Probe(
                status=Status.UNUSABLE, reason="torch is not installed", remedy="pip install torch"
            )
        return Probe(status=Status.READY, devices=(Device(name="CPU"),), priority=20)

    def capabilities(self, probe: Probe, model: ModelSpec, config: Config) -> Capabilities:
        threads = config.options["threads"]
        if threads != "auto" and threads not in map(str, range(1, _MAX_THREADS + 1)):
            raise Unsupported(
                f"--platform-option threads must be auto or from 1 to {_MAX_THREADS}, "
                f"not {threads!r}."
            )
        dtypes: tuple[DType, ...] = ("float16", "bfloat16", "float32")
        if model.stored_dtype == "bfloat16":
            dtypes = ("bfloat16", "float16", "float32")
        return Capabilities(
            dtypes=dtypes,
            block_size=_BLOCK_SIZE,
            quantizations=("int8", "int4"),
            kv_cache_dtypes=dtypes,
            features=_FEATURES,
            packed=_PACKED,
        )

    def refine_memory_estimate(self, config: WorkerConfig, plain: MemoryEstimate) -> MemoryEstimate:
        return _estimate.refine_estimate(config, plain)

    def create_worker(self, config: WorkerConfig) -> Worker:
        from engine_native._worker import NativeWorker

        return NativeWorker(config, self.create_attention(config), self.create_compiler(config))

    def create_attention(self, config: WorkerConfig) -> AttentionBackend[Any, Any, Any]:
        from engine_native._attention import PagedAttention

        return PagedAttention(config)

    def create_compiler(self, config: WorkerConfig) -> Compiler:
        from engine_native._compiler import NativeCompiler

        return NativeCompiler(config)


@hookimpl
def engine_platform() -> PlatformInterface:
    return NativePlatform()
