"""Layers whose state has a fixed size, and lives in slots beside the KV cache. Since 1.1."""

from dataclasses import dataclass
from typing import Literal, Protocol

from engine.contract._ops import Tensor


@dataclass(frozen=True, kw_only=True)
class ConvSpec:
    """One rank's share of a short convolution. Its state is the last `kernel_size - 1` inputs."""

    channels: int
    kernel_size: int


@dataclass(frozen=True, kw_only=True)
class RecurrenceSpec:
    """One rank's share of a layer. Each head's state S is float32 `[key_size, value_size]`."""

    kind: Literal["gated_delta_rule", "selective_scan"]
    heads: int
    key_heads: int
    """Head h reads the query and key of `h // (heads // key_heads)`."""
    key_size: int
    value_size: int


class Recur(Protocol[Tensor]):
    """The recurrent layers of one step. A worker has those whose `Feature` it declares. Since 1.1.

    `state` is an index into `ModelSpec.states`, and a step uses each once. A sequence's state
    begins as `Batch.read_slots` says, passes through its new tokens in order, and is left in
    `Batch.write_slots`. Padding changes no sequence's state.
    """

    def causal_conv(self, state: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`y[t, c] = bias[c] + sum(weight[c, j] * x[t - (K - 1) + j, c] for j in range(K))`.

        `x` is `[T, channels]`. `weight[channels, K]` and `bias[channels]` are constants.
        """

    def gated_delta_rule(
        self, state: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        """For each token and head: `S *= exp(log_decay); S += outer(k, beta * (v - k @ S))`.

        It gives `q @ S`, as `[T, heads, value_size]` like `v`. `q` and `k` are
        `[T, key_heads, key_size]`, already normalized and scaled. `log_decay` and `beta` are
        float32 `[T, heads]`.
        """

    def selective_scan(
        self, state: int, q: Tensor, k: Tensor, v: Tensor, dt: Tensor, a: Tensor
    ) -> Tensor:
        """Mamba 2, whose C, B and x are `q`, `k` and `v`: `S = exp(a * dt) * S + outer(k, dt * v)`.

        It gives `q @ S`. Shapes are those of `gated_delta_rule`. `dt` is float32 `[T, heads]`, and
        `a` a negative `float32_constant` of `[heads]`.
        """
