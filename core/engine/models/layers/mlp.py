"""MLPs and their activations."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from engine.contract import Activation, Feature
from engine.models.layers.builder import Builder
from engine.models.layers.layer import Layer, LayerFn

Tensor = TypeVar("Tensor")


@dataclass(frozen=True)
class Gated:
    """`activation(gate) * up`"""

    kind: Activation
    inputs: ClassVar[int] = 2
    """The number of projections that feed it: the gate and `up`."""

    def build(self, builder: Builder[Tensor], size: int) -> Callable[[Tensor], Tensor]:
        return lambda x: builder.ops.gated_activation(x, self.kind)


@dataclass(frozen=True)
class ClampedSwiGlu:
    """`gate * sigmoid(alpha * gate) * (up + 1)`, with both inputs clamped to `limit`."""

    alpha: float
    limit: float
    inputs: ClassVar[int] = 2

    def build(self, builder: Builder[Tensor], size: int) -> Callable[[Tensor], Tensor]:
        primitives = builder.primitives

        def activate(x: Tensor) -> Tensor:
            x = primitives.binary(x, self.limit, "minimum")
            gate = primitives.narrow(x, 0, size)
            up = primitives.binary(primitives.narrow(x, size, size), -self.limit, "maximum")
            sigmoid = primitives.unary(builder.ops.scale(gate, self.alpha), "sigmoid")
            swish = primitives.binary(gate, sigmoid, "multiply")
            return primitives.binary(swish, primitives.binary(up, 1.0, "add"), "multiply")

        return activate


@dataclass(frozen=True)
class SquaredRelu:
    inputs: ClassVar[int] = 1

    def build(self, builder: Builder[Tensor], size: int) -> Callable[[Tensor], Tensor]:
        primitives = builder.primitives

        def activate(x: Tensor) -> Tensor:
            positive = builder.ops.activation(x, "relu")
            return primitives.binary(positive, positive, "multiply")

        return activate


Nonlinearity = Gated | ClampedSwiGlu | SquaredRelu


@dataclass(frozen=True, kw_only=True)
class Mlp(Layer):
    name: str
    size: int
    activation: Nonlinearity
    bias: bool = False
    names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    """The projections' names. One may be a fused gate and `up`, such as `gate_up_proj`."""

    def requires(self, features: Set[Feature]) -> set[Feature]:
        return set() if isinstance(self.activation, Gated) else {Feature.PRIMITIVES}

    def build(self, builder: Builder[Tensor]) -> LayerFn[Tensor]:
        partial_sum = self.build_partial(builder)
        return lambda x, context: builder.all_reduce(partial_sum(x))

    def build_partial(self, builder: Builder[Tensor]) -> Callable[[Tensor], Tensor]:
        """This rank's partial sum, before the all-reduce."""
        *up_names, down_name = (f"{self.name}.{name}" for name in self.names)
        size, span = self.size, builder.shard.span(self.size)
        in_each = self.activation.inputs // len(up_names)
        stored = [
            builder.projection(n, in_each * size, builder.hidden_size, self.bias) for n in up_names
        ]
        ups = [up.slice_outputs(span) for full in stored for up in full.split([size] * in_each)]
        up, activate = builder.linear(*ups), self.activation.build(builder, len(span))
        full = builder.projection(down_name, builder.hidden_size, size, self.bias)
        down = builder.linear(builder.row_shard(full, span))
        return lambda x: down(activate(up(x)))
