"""A model, as a plugin receives it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol

from engine.contract._capabilities import Feature
from engine.contract._lora import LoraSpec
from engine.contract._ops import Ops, Tensor
from engine.contract._recurrence import ConvSpec, Recur, RecurrenceSpec


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One rank's share of an attention layer, which is causal unless it says otherwise."""

    heads: int
    kv_heads: int
    """Query head h reads KV head `h // (heads // kv_heads)`."""
    head_size: int
    scale: float
    """Multiplies the scores. It is not always `head_size ** -0.5`."""
    window: int | None = None
    """A token sees this many tokens at most, itself included."""
    softcap: float | None = None
    """Scaled scores become `softcap * tanh(score / softcap)`."""
    sinks: bool = False
    """With `Feature.ATTENTION_SINKS`: the model calls `attend_with_sinks` for this layer."""
    latent_size: int | None = None
    """With `Feature.LATENT_ATTENTION`: a value is `key[..., :latent_size]`, so only keys need a
    cache. The heads of `v` and of the result have this size."""
    cache_group: int = 0
    """With `Feature.CACHE_GROUPS`: the layers of a group share block tables and a number of blocks.
    Groups are numbered from 0, and the layers of one have the same window."""
    bidirectional: bool = False
    """With `Feature.BIDIRECTIONAL_ATTENTION`: a token also sees later ones, up to
    `Batch.attention_ends`. A window limits only how far back it sees."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """What is known from a model's configuration, before any weight is downloaded."""

    architecture: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    stored_dtype: str = "float32"
    """The precision that the checkpoint says its weights have."""
    requires: frozenset[Feature] = frozenset()
    """Core refuses the model on a platform that does not declare all of these.

    A model may be offered to `PlatformInterface.capabilities` in several forms, which need
    different features. A worker's has exactly those that the model will use."""
    states: tuple[ConvSpec | RecurrenceSpec, ...] = ()
    """Its recurrent layers, each behind the `Feature` of its kind. Since 1.1."""
    output_size: int | None = None
    """With `Feature.POOLING`: the model gives rows of this width in place of logits. Since 1.1."""
    input_size: int | None = None
    """With `Feature.INPUT_EMBEDDINGS`: the width of `ModelInputs.input_embeddings`. Since 1.1."""
    lora: LoraSpec | None = None
    """With `Feature.LORA`: the adapter slots to reserve. Since 1.1."""


class Attend(Protocol[Tensor]):
    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The worker's `AttentionBackend.attend` for that layer, with its cache and this step."""


class AttendWithSinks(Protocol[Tensor]):
    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        """As `Attend`, where each head's softmax has one more score, whose value is zero.

        `sinks` is a constant `[heads]`. It is neither scaled nor capped. Since 1.1.
        """


class Forward(Protocol[Tensor]):
    def __call__(
        self, token_ids: Tensor, positions: Tensor, logit_rows: Tensor, attend: Attend[Tensor]
    ) -> Tensor:
        """Logits `[R, vocab_size]` from the int32 vectors of a `Batch`. Never branches on them."""


@dataclass(frozen=True, kw_only=True)
class ModelInputs(Generic[Tensor]):
    """The arguments of `Forward`, and then what a worker adds for the features that it declares.

    It grows by fields, which a worker may leave out unless the model requires them. Since 1.1.
    """

    token_ids: Tensor
    positions: Tensor
    logit_rows: Tensor
    attend: Attend[Tensor]
    attend_with_sinks: AttendWithSinks[Tensor] | None = None
    """For the layers with `LayerSpec.sinks`."""
    rope_positions: Tensor | None = None
    """Int32 `[T]`, from `Batch.rope_positions`, or the positions where a batch has none."""
    recur: Recur[Tensor] | None = None
    """For a model with `ModelSpec.states`."""
    input_embeddings: Tensor | None = None
    """`[T, ModelSpec.input_size]`, in the activations' precision: `Batch.input_embeddings` at
    `Batch.embedding_rows`, and zeros for every other token. What they mean is up to the model."""
    lora_slots: Tensor | None = None
    """Int32 `[T]`: the slot of each token's sequence, and 0 for padding. It goes only to
    `LoraOps.add_lora`, and to `Ops.take_rows` as `x`."""


@dataclass(frozen=True, kw_only=True)
class ModelOutputs(Generic[Tensor]):
    """What a step returns. Later fields will each be behind a feature. Since 1.1."""

    logits: Tensor
    """`[R, vocab_size]`, or `[R, output_size]` if the `ModelSpec` has one."""


@dataclass(frozen=True)
class ModelStep(Generic[Tensor]):
    """A `Forward` whose `run` takes `ModelInputs`, for a model that needs their later fields.

    `ModelSource.build` returns one, and `build_step` unwraps it. A plugin makes one only for a
    model of its own, as in a test. Since 1.1.
    """

    run: Callable[[ModelInputs[Tensor]], ModelOutputs[Tensor]]

    def __call__(
        self, token_ids: Tensor, positions: Tensor, logit_rows: Tensor, attend: Attend[Tensor]
    ) -> Tensor:
        inputs = ModelInputs(
            token_ids=token_ids, positions=positions, logit_rows=logit_rows, attend=attend
        )
        return self.run(inputs).logits


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """A model that is ready to be loaded. Core makes it in the worker's own process."""

    spec: ModelSpec
    build: Callable[[Ops[Any]], Forward[Any]]
    """Hands each weight to `ops` once, and returns the model as a function over `ops`."""
    fingerprint: str
    """Changes whenever the weights or the function do."""

    def build_step(self, ops: Ops[Tensor]) -> Callable[[ModelInputs[Tensor]], ModelOutputs[Tensor]]:
        """As `build`, for a worker whose features need fields of `ModelInputs`. Since 1.1."""
        forward = self.build(ops)
        if isinstance(forward, ModelStep):
            return forward.run
        return lambda x: ModelOutputs(
            logits=forward(x.token_ids, x.positions, x.logit_rows, x.attend)
        )
