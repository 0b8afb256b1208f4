"""What each device offers, and what is refused."""

import re
from dataclasses import replace

from engine.contract import (
    Capabilities,
    Config,
    DType,
    Feature,
    ModelSpec,
    PackedSupport,
    Unsupported,
)
from engine_openvino._probe import Cpu

# Block sizes are fixed by each device's PagedAttention kernel.
_X86 = Capabilities(
    dtypes=("float16", "float32"),
    block_size=32,
    quantizations=("int8", "int4"),
    kv_cache_dtypes=("float16", "float32", "int8"),
    features=frozenset(
        {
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
            Feature.POOLING,
            Feature.BIDIRECTIONAL_ATTENTION,
            Feature.INPUT_EMBEDDINGS,
            Feature.LORA,
        }
    ),
    packed=(
        PackedSupport(
            codes=("uint4", "uint5", "uint6", "uint8", "e2m1"),
            group_multiple=16,
            offsets=True,
            permuted=True,
        ),
    ),
)
# OpenVINO lowers the whole graph to bfloat16, also the routers and states that need float32.
_BFLOAT16_FEATURES = frozenset(
    {
        Feature.OVERLAP,
        Feature.CACHE_GROUPS,
        Feature.ROPE_POSITIONS,
        Feature.POOLING,
        Feature.BIDIRECTIONAL_ATTENTION,
    }
)
# Arm and the GPU have other kernels for all that x86 adds, and none of them has been run.
# Their int8 caches are laid out differently too, and Arm's attention takes no 16-bit cache.
_ARM = Capabilities(
    dtypes=("float32",),
    block_size=32,
    kv_cache_dtypes=("float32",),
    features=frozenset({Feature.OVERLAP, Feature.POOLING}),
)
_GPU = Capabilities(
    dtypes=("float16", "float32"),
    block_size=16,
    quantizations=("int8", "int4"),
    kv_cache_dtypes=("float16", "float32"),
    features=frozenset({Feature.OVERLAP, Feature.POOLING}),
)
_SMALLEST_GPU_HEAD = 16


def on_gpu(config: Config) -> bool:
    return config.options["device"] != "CPU"


def capabilities_for(cpu: Cpu, model: ModelSpec, config: Config) -> Capabilities:
    if not re.fullmatch(r"CPU|GPU(\.[0-9]+)?", device := config.options["device"]):
        raise Unsupported(
            f"--platform-option device must be CPU, GPU or one such as GPU.1, not {device!r}."
        )
    if config.world_size > 1:
        raise _unsupported("split a model over several workers (--tensor-parallel-size)")
    if any(layer.softcap is not None for layer in model.layers):
        raise _unsupported(f"cap attention scores, as this {model.architecture} does")
    if cpu is Cpu.SVE:
        if on_gpu(config):
            raise _unsupported("use a GPU from an Arm CPU")
        return _ARM
    if on_gpu(config):
        _check_gpu_layers(model)
        return _GPU
    return _x86(cpu, model, config)


def _x86(cpu: Cpu, model: ModelSpec, config: Config) -> Capabilities:
    # A block's keys share a scale for each channel, so a draft token requantizes the others.
    # With a scale for each token, 8 bits would still magnify differences between kernels.
    offered = replace(_X86, speculation=config.kv_cache_dtype != "int8")
    if cpu not in (Cpu.AVX512_BF16, Cpu.AMX):
        return offered
    dtypes: tuple[DType, ...] = (*offered.dtypes, "bfloat16")
    if config.dtype != "bfloat16":
        return replace(offered, dtypes=dtypes)
    # A model that takes images is offered again as text only.
    missing = model.requires & (offered.features - _BFLOAT16_FEATURES)
    if missing and Feature.INPUT_EMBEDDINGS not in missing:
        what = "LoRA adapters" if missing == {Feature.LORA} else model.architecture
        raise Unsupported(
            f"The openvino platform runs {what} only with float32 activations. "
            "Drop --dtype bfloat16."
        )
    return replace(
        offered, dtypes=dtypes, kv_cache_dtypes=("bfloat16", "int8"), features=_BFLOAT16_FEATURES
    )


def _check_gpu_layers(model: ModelSpec) -> None:
    shapes = {(layer.kv_heads, layer.head_size, layer.heads) for layer in model.layers}
    if len(shapes) > len({shape[:2] for shape in shapes}):
        raise Unsupported(
            "On a GPU, the openvino platform cannot run layers that differ only in their "
            "number of query heads. Use --platform-option device=CPU."
        )
    for layer in model.layers:
        if layer.head_size < _SMALLEST_GPU_HEAD:
            raise Unsupported(
                f"OpenVINO's GPU kernels need a head size of {_SMALLEST_GPU_HEAD} or more, and "
                f"this {model.architecture} has {layer.head_size}. "
                "Use --platform-option device=CPU."
            )


def _unsupported(what: str) -> Unsupported:
    return Unsupported(f"The openvino platform cannot {what}. Use --platform cpu.")
