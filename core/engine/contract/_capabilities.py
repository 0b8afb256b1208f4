"""What a platform can do, as data that the one scheduler obeys."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from engine.contract._packed import PackedSupport

DType = Literal["float32", "float16", "bfloat16"]


class Feature(StrEnum):
    """Optional behaviour. Core uses one only on a platform that declares it.

    Later releases add members, so declare them by name. Core ignores one that is newer than the
    oldest release that the plugin's requirement on `core` admits. A worker that fills in
    `ModelInputs` calls `ModelSource.build_step` in place of `build`.
    """

    OVERLAP = "overlap"
    """The worker honours `Batch.carried_rows`, so a step is scheduled while the last one runs."""
    EXPERTS = "experts"
    """The worker's ops have `ExpertOps`."""
    TENSOR_PARALLEL = "tensor_parallel"
    """The worker's ops have `ParallelOps`, and it joins the other ranks as `WorkerConfig` says."""
    TORCH_MODULES = "torch_modules"
    """The worker's tensors are torch's, and a model may run any torch code on them between ops.
    Core needs that to run transformers' own classes, and its reference for ops that are missing."""
    PRIMITIVES = "primitives"
    """The worker's ops have `PrimitiveOps`. Since 1.1."""
    ROUTED_EXPERTS = "routed_experts"
    """The worker's ops have `RoutedExpertOps`. It needs `PRIMITIVES` too. Since 1.1."""
    LATENT_ATTENTION = "latent_attention"
    """Multi-head latent attention (MLA): the worker honours `LayerSpec.latent_size`, and its ops
    have `LatentOps`. It needs `PRIMITIVES` too. Since 1.1."""
    ATTENTION_SINKS = "attention_sinks"
    """The worker fills in `ModelInputs.attend_with_sinks`. For a worker of the sdk, the attention
    backend has `SupportsSinks`. Since 1.1."""
    CACHE_GROUPS = "cache_groups"
    """The worker honours `LayerSpec.cache_group`, `Batch.group_tables` and
    `CachePlan.group_blocks`, and fills in `CacheBudget.group_block_bytes`. No block that is wholly
    before a layer's window reaches its result: core frees those, and puts `SCRATCH_BLOCK` in their
    place. Since 1.1."""
    ROPE_POSITIONS = "rope_positions"
    """The worker passes `Batch.rope_positions` on in `ModelInputs`. Since 1.1."""
    CAUSAL_CONV = "causal_conv"
    """The worker keeps `CachePlan.num_slots` slots of state for each `ConvSpec` in
    `ModelSpec.states`, counts them in `CacheBudget.slot_bytes`, and gives `ModelInputs.recur` the
    method `Recur.causal_conv`. Since 1.1."""
    GATED_DELTA_RULE = "gated_delta_rule"
    """As `CAUSAL_CONV`, for a `RecurrenceSpec` of this kind and `Recur.gated_delta_rule`. It needs
    `PRIMITIVES` too. Since 1.1."""
    SELECTIVE_SCAN = "selective_scan"
    """As `CAUSAL_CONV`, for a `RecurrenceSpec` of this kind and `Recur.selective_scan`. It needs
    `PRIMITIVES` too. Since 1.1."""
    POOLING = "pooling"
    """The worker honours `ModelSpec.output_size`, and has `SupportsPooling`. Since 1.1."""
    BIDIRECTIONAL_ATTENTION = "bidirectional_attention"
    """The attention backend honours `LayerSpec.bidirectional` and `Batch.attention_ends`.
    Since 1.1."""
    INPUT_EMBEDDINGS = "input_embeddings"
    """The worker passes `Batch.input_embeddings` on in `ModelInputs`. Since 1.1."""
    LORA = "lora"
    """The worker has `SupportsLora`, its ops have `LoraOps`, and it passes `Batch.lora_slots` on
    in `ModelInputs`. Since 1.1."""


@dataclass(frozen=True, kw_only=True)
class Bucket:
    """A static shape that is compiled at warm-up. Each field is an upper bound on a batch."""

    sequences: int
    query_len: int
    """New tokens of any one sequence: 1 for a decode bucket."""
    context_len: int
    """Past and new tokens of any one sequence."""
    logit_rows: int
    """At least `sequences`. More lets a prompt be scored several tokens a step."""
    total_tokens: int | None = None
    """New tokens of all sequences together, for a backend that takes them packed end to end.
    It lies between `sequences` and `sequences * query_len`, which None stands for. Not with
    `Capabilities.static_shapes`. Since 1.1."""

    @property
    def tokens(self) -> int:
        """The length that a batch's tokens are padded to."""
        return self.total_tokens or self.sequences * self.query_len


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    dtypes: tuple[DType, ...]
    """The precisions on offer. `--dtype auto` takes the first."""
    block_size: int
    """Tokens in a block of the KV cache."""
    buckets: tuple[Bucket, ...] = ()
    static_shapes: bool = False
    """If set, every batch fits a bucket. Otherwise buckets are only a fast path."""
    mixed_batches: bool = True
    """If unset, the query lengths of a batch are all 1 or all greater than 1."""
    features: frozenset[Feature] = frozenset()
    environments: tuple[Mapping[str, str], ...] = ()
    """Empty, or variables for each rank: set in its own process before torch is imported."""
    collective_backend: str = "gloo"
    """With `Feature.TENSOR_PARALLEL`: the backend of `torch.distributed`."""
    ray_resource: str | None = None
    """The resource of which a rank takes one in a Ray cluster, such as `GPU`. None takes a CPU."""
    quantizations: tuple[str, ...] = ()
    """The values of `Config.quantization` that the worker applies."""
    kv_cache_dtypes: tuple[str, ...] = ()
    """The values of `Config.kv_cache_dtype` that the attention backend stores."""
    speculation: bool = True
    """Whether speculative decoding is safe. Unset it if a rejected draft token would change the
    results of the tokens before it, as in a cache whose blocks share a scale. Since 1.1."""
    packed: tuple[PackedSupport, ...] = ()
    """The stored formats for which the worker uses `Weight.packed`. Since 1.1."""
    default_max_model_len: int | None = None
    """Caps `Config.max_model_len` unless the user sets it, as where a longer context may not
    compile. If it applies, core calls `capabilities` again with the shorter one. Since 1.1."""
