"""How a model runs on an NPU, decided without torch."""

from dataclasses import replace

from engine import sdk
from engine.contract import (
    Bucket,
    Capabilities,
    Config,
    DType,
    Feature,
    LayerSpec,
    MemoryEstimate,
    ModelSpec,
    Unsupported,
    WorkerConfig,
)

BLOCK_SIZE = 128
# Padding stays under a block, so that each padded token has a slot of its own to write to.
_GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
# The most that an A2 card, or one die of an A3, has. No file that a probe may read has the size.
_MAX_DEVICE_BYTES = 64 << 30
# An allowance for the driver, CANN and HCCL.
_RUNTIME_BYTES = 4 << 30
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
# Graphs need the fused operator. Core then expands latent layers, and serves Gemma without images.
_UNFUSED_FEATURES = frozenset({Feature.LATENT_ATTENTION, Feature.BIDIRECTIONAL_ATTENTION})


def capabilities(model: ModelSpec, config: Config) -> Capabilities:
    dtypes: tuple[DType, ...] = ("bfloat16", "float16")
    if model.stored_dtype == "float16":
        dtypes = ("float16", "bfloat16")
    graphs = config.options.get("graphs") == "true" and not config.enforce_eager
    return Capabilities(
        # Graphs need the fused attention operator, which has no float32.
        dtypes=dtypes if graphs else (*dtypes, "float32"),
        block_size=BLOCK_SIZE,
        buckets=_decode_buckets(model, config.dtype or dtypes[0], config) if graphs else (),
        features=_FEATURES - _UNFUSED_FEATURES if graphs else _FEATURES,
        # The stand-ins register operators permanently, so they get a process of their own.
        # ASCEND_RT_VISIBLE_DEVICES is left to the user or to Ray: `device_index` counts within it.
        environments=({},) * config.world_size if config.simulate else (),
        collective_backend="gloo" if config.simulate else "hccl",
        ray_resource=None if config.simulate else "NPU",
    )


def refine_estimate(config: WorkerConfig, plain: MemoryEstimate) -> MemoryEstimate:
    working_bytes = plain.working_bytes + sdk.sampler_bytes(config) + _RUNTIME_BYTES
    estimate = replace(plain, working_bytes=working_bytes)
    if config.probe.devices[0].architecture not in ("910b", "910_93"):
        return estimate
    caveat = (
        "The NPU is taken to have 64 GiB. A 910B4 has 32: if `npu-smi info` shows that, "
        "give --device-memory 32G."
    )
    return replace(estimate, device_bytes=_MAX_DEVICE_BYTES, caveat=caveat)


def unfused_reason(layer: LayerSpec, dtype: DType, max_model_len: int) -> str | None:
    """What the layer has that the fused attention operator is not documented to take."""
    limits = {
        "float32": dtype == "float32",
        f"heads of size {layer.head_size}": layer.head_size not in (128, 192),
        "more than 256 heads": layer.heads > 256,
        "more than 64 heads for each KV head": layer.heads > 64 * layer.kv_heads,
        "soft-capped scores": layer.softcap is not None,
        "attention sinks": layer.sinks,
        "bidirectional spans over a paged cache": layer.bidirectional,
        "values that are part of the keys": layer.latent_size is not None,
        # The operator has a banded mode, but is documented to ignore the mode when decoding.
        f"a window of {layer.window} tokens": (layer.window or max_model_len) < max_model_len,
        "a context of more than 262144 tokens": max_model_len > 262144,
    }
    return " and ".join(name for name, present in limits.items() if present) or None


def _decode_buckets(model: ModelSpec, dtype: DType, config: Config) -> tuple[Bucket, ...]:
    remedy = "Drop --platform-option graphs=true."
    if Feature.TORCH_MODULES in model.requires:
        raise Unsupported(
            f"{model.architecture} runs transformers' own code, which cannot be captured. {remedy}"
        )
    for layer in model.layers:
        # Core offers a model that takes images again as text only, with causal layers.
        as_run = replace(layer, bidirectional=False) if model.input_size else layer
        if reason := unfused_reason(as_run, dtype, config.max_model_len):
            raise Unsupported(
                f"NPU graphs need the fused attention operator, which does not take {reason}. "
                + remedy
            )
    largest = min(config.max_num_seqs, config.max_num_batched_tokens)
    return tuple(
        Bucket(sequences=size, query_len=1, context_len=config.max_model_len, logit_rows=size)
        for size in sorted({min(size, largest) for size in _GRAPH_SIZES})
    )
