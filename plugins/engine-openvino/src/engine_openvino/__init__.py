"""The `openvino` platform. Only its factories load OpenVINO and torch."""

from types import MappingProxyType
from typing import Any

from engine.contract import (
    AttentionBackend,
    Capabilities,
    Compiler,
    Config,
    Device,
    Feature,
    Host,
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

__all__ = ["OpenVinoPlatform", "engine_platform"]

# Fixed by each device's PagedAttention kernel.
_BLOCK_SIZES = {"CPU": 32, "GPU": 16}
# `PagedAttention.block_bytes` knows the CPU's layout of int8. The GPU's has float16 scales.
_KV_CACHE_DTYPES = {"CPU": ("float16", "float32", "int8"), "GPU": ("float16", "float32")}
# The GPU has other kernels for all that the CPU adds, and none of them has been run.
_FEATURES = {
    "CPU": (
        Feature.OVERLAP,
        Feature.PRIMITIVES,
        Feature.EXPERTS,
        Feature.ROUTED_EXPERTS,
        Feature.LATENT_ATTENTION,
        Feature.ATTENTION_SINKS,
        Feature.CACHE_GROUPS,
        Feature.ROPE_POSITIONS,
        Feature.CAUSAL_CONV,
        Feature.GATED_DELTA_RULE,
        Feature.SELECTIVE_SCAN,
    ),
    "GPU": (Feature.OVERLAP,),
}
_PACKED = PackedSupport(
    codes=("uint4", "uint5", "uint6", "uint8", "e2m1"),
    group_multiple=16,
    offsets=True,
    permuted=True,
)
_SMALLEST_GPU_HEAD = 16
_PACKAGES = ("openvino", "torch")


class OpenVinoPlatform(PlatformInterface):
    accelerator = False
    options = MappingProxyType(
        {"device": Option(default="CPU", help="The OpenVINO device.", choices=tuple(_BLOCK_SIZES))}
    )

    def probe(self, host: Host) -> Probe:
        for package in _PACKAGES:
            if package not in host.packages:
                return Probe(
                    status=Status.UNUSABLE,
                    reason=f"{package} is not installed",
                    remedy=f"pip install {package}",
                )
        versions = {package: host.packages[package] for package in _PACKAGES}
        return Probe(
            status=Status.READY, devices=(Device(name="CPU"),), versions=versions, priority=10
        )

    def capabilities(self, probe: Probe, model: ModelSpec, config: Config) -> Capabilities:
        if config.enforce_eager:
            raise _unsupported("run a model without compiling it (--enforce-eager)")
        if config.world_size > 1:
            raise _unsupported("split a model over several workers (--tensor-parallel-size)")
        if any(layer.softcap is not None for layer in model.layers):
            raise _unsupported(f"cap attention scores, as this {model.architecture} does")
        device = config.options["device"]
        shapes = {(layer.kv_heads, layer.head_size, layer.heads) for layer in model.layers}
        if device == "GPU" and len(shapes) > len({shape[:2] for shape in shapes}):
            raise Unsupported(
                "On a GPU, the openvino platform cannot run layers that differ only in their "
                "number of query heads. Use --platform-option device=CPU."
            )
        for layer in model.layers:
            if device == "GPU" and layer.head_size < _SMALLEST_GPU_HEAD:
                raise Unsupported(
                    f"OpenVINO's GPU kernels need a head size of {_SMALLEST_GPU_HEAD} or more, and "
                    f"this {model.architecture} has {layer.head_size}. "
                    "Use --platform-option device=CPU."
                )
        return Capabilities(
            dtypes=("float16", "float32"),
            block_size=_BLOCK_SIZES[device],
            quantizations=("int8", "int4"),
            kv_cache_dtypes=_KV_CACHE_DTYPES[device],
            features=frozenset(_FEATURES[device]),
            packed=(_PACKED,) if device == "CPU" else (),
            # A block's keys share a scale for each channel, so a draft rounds earlier ones anew.
            # With a scale for each token, 8 bits still magnify the noise between kernels.
            speculation=config.kv_cache_dtype != "int8",
        )

    def create_worker(self, config: WorkerConfig) -> Worker:
        from engine_openvino._worker import OpenVinoWorker

        return OpenVinoWorker(config, self.create_attention(config), self.create_compiler(config))

    def create_attention(self, config: WorkerConfig) -> AttentionBackend[Any, Any, Any]:
        from engine_openvino._attention import PagedAttention

        return PagedAttention(config)

    def create_compiler(self, config: WorkerConfig) -> Compiler:
        from engine_openvino._compiler import OpenVinoCompiler

        return OpenVinoCompiler(config)


def _unsupported(what: str) -> Unsupported:
    return Unsupported(f"The openvino platform cannot {what}. Use --platform cpu.")


@hookimpl
def engine_platform() -> PlatformInterface:
    return OpenVinoPlatform()
