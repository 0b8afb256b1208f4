"""A model, as a plugin receives it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from engine.contract._capabilities import Feature
from engine.contract._ops import Ops, Tensor


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One rank's share of a causal attention layer."""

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
    """Core refuses the model on a platform that does not declare all of these."""


class Attend(Protocol[Tensor]):
    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The worker's `AttentionBackend.attend` for that layer, with its cache and this step."""


class Forward(Protocol[Tensor]):
    def __call__(
        self, token_ids: Tensor, positions: Tensor, logit_rows: Tensor, attend: Attend[Tensor]
    ) -> Tensor:
        """Logits `[R, vocab_size]` from the int32 vectors of a `Batch`. Never branches on them."""


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """A model that is ready to be loaded. Core makes it in the worker's own process."""

    spec: ModelSpec
    build: Callable[[Ops[Any]], Forward[Any]]
    """Hands each weight to `ops` once, and returns the model as a function over `ops`."""
    fingerprint: str
    """Changes whenever the weights or the function do."""
