"""The closed set of operations that every model is written in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from engine.contract._packed import PackedRows

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

Tensor = TypeVar("Tensor")
Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True, kw_only=True)
class Weight:
    """A tensor of the model, already fused and cut for this rank, and not yet read."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]
    """Returns it on the CPU, in the precision it was stored in. Do not write to the result.

    One that is stored quantized is dequantized, to the precision of the activations."""
    role: Literal["embedding", "head", "router", "experts"] | None = None
    """A hint for a plugin that rounds or packs weights by their use. A tied head is an
    `embedding`. Later releases may add values. Since 1.1."""
    packed: tuple[PackedRows, ...] | None = None
    """If it is stored quantized in formats that `Capabilities.packed` covers: all its rows, in
    order, for the plugin to take in place of `read`. `[E, out, in]` counts as `E * out` rows.
    Several runs come from fusing matrices that differ in format or are permuted. Since 1.1."""

    def read_numpy(self) -> NDArray[np.float32]:
        """As `read`, in float32 and contiguous, since numpy has no bfloat16. Since 1.1."""
        return self.read().float().contiguous().numpy()


class Ops(Protocol[Tensor]):
    """A model touches tensors only through these, so `Tensor` is whatever the plugin likes.

    With torch tensors the model runs, or is traced; with a compiler's nodes it builds a graph.
    `engine.sdk.TorchOps` is the reference for each. T is the number of tokens in the batch. No
    operation changes its arguments.
    """

    def constant(self, weight: Weight) -> Tensor:
        """At load: place a norm's weight, a bias or a table, in the activations' precision."""

    def matrix(self, weight: Weight) -> Any:
        """At load: place an `[out, in]` matrix, packed as `linear` and `embedding` want it."""

    def embedding(self, ids: Tensor, matrix: Any) -> Tensor:
        """The matrix's rows at `ids[T]`."""

    def linear(self, x: Tensor, matrix: Any, bias: Tensor | None) -> Tensor:
        """`x @ matrix.T + bias`."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Over the last axis of `[T, width]` or `[T, heads, head_size]`."""

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """`rms_norm(x + residual)`, and `x + residual`."""

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Over the last axis."""

    def split_heads(self, x: Tensor, counts: Sequence[int], head_size: int) -> Sequence[Tensor]:
        """Cut `[T, sum(counts) * head_size]` into one `[T, count, head_size]` for each count."""

    def rope(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Rotate the first R channels of each head, pairing channel i with i + R/2.

        `cos` and `sin` are `[T, R]`, their second half equal to their first.
        """

    def activation(self, x: Tensor, kind: Activation) -> Tensor:
        """Elementwise."""

    def gated_activation(self, x: Tensor, kind: Activation) -> Tensor:
        """`activation(gate) * up`, where x holds `gate` and then `up` along its last axis."""

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        """Elementwise, on equal shapes."""

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """`x * factor`."""

    def softcap(self, x: Tensor, cap: float) -> Tensor:
        """`cap * tanh(x / cap)`."""

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """`x[rows]`, of an activation or a constant."""


class ExpertOps(Protocol[Tensor]):
    """What `Feature.EXPERTS` adds to `Ops`."""

    def experts(
        self,
        x: Tensor,
        router_logits: Tensor,
        gate_up: Tensor,
        down: Tensor,
        top_k: int,
        renormalize: bool,
        kind: Activation,
    ) -> Tensor:
        """For each token, the weighted sum of its `top_k` likeliest of E gated MLPs.

        The weights are the softmax of `router_logits[T, E]`, scaled to sum to 1 over the chosen
        ones if `renormalize`. `gate_up` is a constant `[E, 2 * inner, width]`, and `down` a
        constant `[E, width, inner]`.
        """


class ParallelOps(Protocol[Tensor]):
    """What `Feature.TENSOR_PARALLEL` adds to `Ops`. Every rank makes the same calls in order."""

    def embedding_shard(self, ids: Tensor, matrix: Any, first_id: int) -> Tensor:
        """As `embedding`, where the matrix has the rows from `first_id` on. Other ids give 0."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the ranks. Unlike other ops it may overwrite `x`."""

    def all_gather(self, x: Tensor, width: int) -> Tensor:
        """The ranks' `[R, part]` side by side, in their order, cut to `[R, width]`."""
