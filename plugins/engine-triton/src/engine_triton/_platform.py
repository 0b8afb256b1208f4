"""The base class of the `cuda` and `rocm` platforms."""

from typing import Any, ClassVar

from packaging.version import Version

from engine import sdk
from engine.contract import (
    AttentionBackend,
    Bucket,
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
    Unsupported,
    Worker,
    WorkerConfig,
)
from engine_triton._estimate import refine_estimate
from engine_triton._formats import PACKED, QUANTIZATIONS
from engine_triton._software import triton_version
from engine_triton._tiles import MAX_GQA_GROUP, MAX_HEAD_SIZE, MAX_ROPE_CHANNELS, value_size

_BLOCK_SIZE = 16
_MAX_GRAPH_BATCH = 512
_MAX_SIMULATED_GRAPH_BATCH = 4
# Larger steps take the GPU longer than Python takes to launch them, so graphs gain nothing.
_MIXED_GRAPH_TOKENS = (8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 640, 768, 896, 1024)
_SIMULATED_MIXED_GRAPH_TOKENS = (10,)
# As many as core asks for to score a prompt or to check drafts.
_MIN_LOGIT_ROWS = 256
_FEATURES = frozenset(
    {
        Feature.OVERLAP,
        Feature.EXPERTS,
        Feature.TORCH_MODULES,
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
        Feature.BIDIRECTIONAL_ATTENTION,
        Feature.INPUT_EMBEDDINGS,
        Feature.LORA,
    }
)


class TritonPlatform(PlatformInterface):
    """For a GPU that torch calls `cuda`. A subclass adds `probe` and `_simulated_architecture`."""

    _simulated_architecture: ClassVar[str]
    """The GPU whose tiles a simulation runs with."""

    def probe_simulation(self, host: Host) -> Probe:
        packages = host.packages
        triton = triton_version(host)
        if triton is None or "torch" not in packages:
            return Probe(
                status=Status.UNUSABLE,
                reason=f"{'torch' if triton else 'triton'} is not installed",
                remedy="pip install . './plugins/engine-triton[simulate]'",
            )
        numpy = packages.get("numpy", "2")
        if Version(triton).release < (3, 7) and Version(numpy).release >= (2, 4):
            return Probe(
                status=Status.UNUSABLE,
                reason=f"the interpreter of Triton {triton} fails on numpy {numpy}",
                remedy="pip install 'numpy<2.4'",
            )
        architecture = self._simulated_architecture
        return Probe(
            status=Status.READY,
            devices=tuple(
                Device(name=f"simulated {architecture}", index=index, architecture=architecture)
                for index in range(2)
            ),
            versions={"torch": packages["torch"], "triton": triton},
        )

    def capabilities(self, probe: Probe, model: ModelSpec, config: Config) -> Capabilities:
        _check_layers(model)
        # Code that is not written in the ops may read a tensor on the host, which a graph cannot.
        eager = config.enforce_eager or Feature.TORCH_MODULES in model.requires
        # Triton reads this as it is imported.
        environment = {"TRITON_INTERPRET": "1" if config.simulate else "0"}
        return Capabilities(
            dtypes=_dtypes(model),
            block_size=_BLOCK_SIZE,
            buckets=() if eager else _buckets(model, config),
            features=_FEATURES,
            environments=(environment,) * config.world_size,
            collective_backend="gloo" if config.simulate else "nccl",
            ray_resource=None if config.simulate else "GPU",
            quantizations=QUANTIZATIONS,
            packed=PACKED,
            kv_cache_dtypes=("fp8_e4m3", "fp8_e5m2"),
        )

    def refine_memory_estimate(self, config: WorkerConfig, plain: MemoryEstimate) -> MemoryEstimate:
        return refine_estimate(config, plain)

    def create_worker(self, config: WorkerConfig) -> Worker:
        from engine_triton._device import device_for
        from engine_triton._worker import GpuWorker

        attention, compiler = self.create_attention(config), self.create_compiler(config)
        return GpuWorker(device_for(config), attention, compiler)

    def create_attention(self, config: WorkerConfig) -> AttentionBackend[Any, Any, Any]:
        from engine_triton._attention import PagedAttention
        from engine_triton._device import device_for

        return PagedAttention(device_for(config))

    def create_compiler(self, config: WorkerConfig) -> Compiler:
        from engine_triton._graphs import DeviceGraphs, RerunGraph

        return sdk.GraphCompiler(RerunGraph if config.simulate else DeviceGraphs().new_graph)


def _check_layers(model: ModelSpec) -> None:
    for layer in model.layers:
        size, group = value_size(layer), layer.heads // layer.kv_heads
        if size > MAX_HEAD_SIZE:
            problem = f"a head size of {size}; they take up to {MAX_HEAD_SIZE}"
        elif (rope := layer.head_size - size) > MAX_ROPE_CHANNELS:
            problem = f"{rope} rope channels in a latent key; they take up to {MAX_ROPE_CHANNELS}"
        elif group > MAX_GQA_GROUP and not layer.latent_size:
            problem = f"{group} query heads to a KV head; they take up to {MAX_GQA_GROUP}"
        else:
            continue
        raise Unsupported(
            f"The GPU kernels cannot run {model.architecture}, which has {problem}. "
            "Use --platform cpu."
        )


def _dtypes(model: ModelSpec) -> tuple[DType, ...]:
    # bfloat16 has the range of float32, so a checkpoint of any precision fits it.
    if model.stored_dtype == "float16":
        return "float16", "bfloat16", "float32"
    return "bfloat16", "float16", "float32"


def _buckets(model: ModelSpec, config: Config) -> tuple[Bucket, ...]:
    decode = () if model.output_size else _decode_buckets(config)  # A pooling model never decodes.
    return decode + _mixed_buckets(model, config)


def _decode_buckets(config: Config) -> tuple[Bucket, ...]:
    """The kernels read lengths from the device, so one graph serves contexts of any length."""
    limit = _MAX_SIMULATED_GRAPH_BATCH if config.simulate else _MAX_GRAPH_BATCH
    largest = min(config.max_num_seqs, config.max_num_batched_tokens, limit)
    sizes = [1] if config.simulate else [1, 2, 4, *range(8, 64, 8), *range(64, largest, 16)]
    return tuple(
        Bucket(sequences=size, query_len=1, context_len=config.max_model_len, logit_rows=size)
        for size in [*(size for size in sizes if size < largest), largest]
    )


def _mixed_buckets(model: ModelSpec, config: Config) -> tuple[Bucket, ...]:
    """For steps with prompt or draft tokens, by their number of tokens alone."""
    if model.states:
        return ()  # The recurrent layers would pad each sequence to all of the bucket's tokens.
    sizes = _SIMULATED_MIXED_GRAPH_TOKENS if config.simulate else _MIXED_GRAPH_TOKENS
    largest = min(config.max_num_batched_tokens, config.max_num_seqs * config.max_model_len)
    # Mean pooling takes a row for each token.
    rows = largest if model.output_size else max(config.max_num_seqs, _MIN_LOGIT_ROWS)
    return tuple(
        Bucket(
            sequences=min(tokens, config.max_num_seqs),
            query_len=min(tokens, config.max_model_len),
            context_len=config.max_model_len,
            logit_rows=min(tokens, rows),
            total_tokens=tokens,
        )
        for tokens in sorted({min(size, largest) for size in sizes})
        if min(tokens, config.max_model_len) > 1
    )
