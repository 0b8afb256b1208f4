"""Optional operations, each set behind a `Feature`, from which core composes newer models."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from engine.contract._ops import Tensor, Weight

Unary = Literal["sigmoid", "softplus", "exp", "log", "rsqrt"]
Binary = Literal["add", "multiply", "divide", "minimum", "maximum"]


class PrimitiveOps(Protocol[Tensor]):
    """What `Feature.PRIMITIVES` adds to `Ops`. Since 1.1.

    They take `[T, width]` or `[T, heads, head_size]`, and treat each row alone. A result has the
    precision of the first argument. Only these take float32 among 16-bit activations, unless
    another op says so. Their results go to any op, and need not be contiguous.
    """

    def float32_constant(self, weight: Weight) -> Tensor:
        """At load: as `constant`, in float32 whatever the activations' precision is."""

    def to_float32(self, x: Tensor) -> Tensor:
        """For sums and comparisons that need more than 16 bits, as in a router."""

    def to_activation_dtype(self, x: Tensor) -> Tensor:
        """The way back from `to_float32`."""

    def reshape(self, x: Tensor, row_shape: Sequence[int]) -> Tensor:
        """`[T, *row_shape]`, which has one axis or two after T."""

    def narrow(self, x: Tensor, start: int, size: int) -> Tensor:
        """`x[..., start : start + size]`."""

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Along the last axis. The other axes are equal."""

    def unary(self, x: Tensor, kind: Unary) -> Tensor:
        """Elementwise. `softplus` is finite for any finite x."""

    def binary(self, a: Tensor, b: Tensor | float, kind: Binary) -> Tensor:
        """Elementwise, with the shape of `a`.

        `b` is a number, a constant with the last axes of `a`, or an activation with as many axes
        as `a`. Any axis of it but T may be 1, and is then broadcast. Its precision may differ.
        """

    def sum(self, x: Tensor) -> Tensor:
        """Over the last axis, which stays with a size of 1."""

    def softmax(self, x: Tensor) -> Tensor:
        """Over the last axis."""

    def top_k_mask(self, x: Tensor, k: int) -> Tensor:
        """1 at exactly k of the largest values along the last axis, and 0 at the others."""


class RoutedExpertOps(Protocol[Tensor]):
    """What `Feature.ROUTED_EXPERTS` adds to `Ops`: experts with any router and activation.

    Between `dispatch` and `combine` a tensor is `[N, width]`, with a row for each pair of a token
    and one of its experts. N and the order are the plugin's: `T * top_k` rows sorted by expert,
    say, or `T * E` where shapes must be static. Besides `expert_linear`, a model applies only
    `activation`, `gated_activation`, `add`, `scale` and primitives to it. Since 1.1.
    """

    def expert_matrices(self, weight: Weight) -> Any:
        """At load: place `[E, out, in]`, packed as `expert_linear` wants it."""

    def dispatch(self, x: Tensor, weights: Tensor, top_k: int) -> tuple[Tensor, Any]:
        """The rows of `x[T, width]` for their experts, and the routing: a value of your own.

        `weights` is float32 `[T, E]` and not negative. At most `top_k` in a row are not 0. A row
        may be NaN, which must affect that token alone.
        """

    def expert_linear(self, x: Tensor, routing: Any, matrices: Any, bias: Tensor | None) -> Tensor:
        """`linear` of each row by its own expert. `bias` is a constant `[E, out]`."""

    def combine(self, x: Tensor, routing: Any) -> Tensor:
        """`[T, width]`: for each token, the sum of its rows times their weights.

        An expert that was not chosen adds nothing, even if its row has overflowed.
        """


class LatentOps(Protocol[Tensor]):
    """What `Feature.LATENT_ATTENTION` adds to `Ops`. Since 1.1."""

    def head_matrices(self, weight: Weight) -> Any:
        """At load: place `[heads, out, in]`, packed as `head_linear` wants it."""

    def head_linear(self, x: Tensor, matrices: Any) -> Tensor:
        """`[T, heads, in]` to `[T, heads, out]`, each head by its own matrix."""
