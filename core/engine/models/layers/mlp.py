"""MLPs, and what stands between their two projections."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from engine.contract import Activation, Feature
from engine.models.layers.layer import Layer, Run
from engine.models.layers.parts import Parts

Tensor = TypeVar("Tensor")


@dataclass(frozen=True)
class Gated:
    """`activation(gate) * up`"""

    kind: Activation
    inputs: ClassVar[int] = 2
    """The projections that feed it: a gate and `up`, or `up` alone."""

    def build(self, parts: Parts[Tensor], size: int) -> Callable[[Tensor], Tensor]:
        return lambda x: parts.ops.gated_activation(x, self.kind)


@dataclass(frozen=True)
class ClampedSwiGlu:
    """`gate * sigmoid(alpha * gate) * (up + 1)`, with both inputs held to the limit."""

    alpha: float
    limit: float
    inputs: ClassVar[int] = 2

    def build(self, parts: Parts[Tensor], size: int) -> Callable[[Tensor], Tensor]:
        primitives = parts.primitives

        def activate(x: Tensor) -> Tensor:
            x = primitives.binary(x, self.limit, "minimum")
            gate = primitives.narrow(x, 0, size)
            up = primitives.binary(primitives.narrow(x, size, size), -self.limit, "maximum")
            sigmoid = primitives.unary(parts.ops.scale(gate, self.alpha), "sigmoid")
            swish = primitives.binary(gate, sigmoid, "multiply")
            return primitives.binary(swish, primitives.binary(up, 1.0, "add"), "multiply")

        return activate


@dataclass(frozen=True)
class SquaredRelu:
    inputs: ClassVar[int] = 1

    def build(self, parts: Parts[Tensor], size: int) -> Callable[[Tensor], Tensor]:
        primitives = parts.primitives

        def activate(x: Tensor) -> Tensor:
            positive = parts.ops.activation(x, "relu")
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
    """Of its projections. One name may stand for the gate and `up`, stored one after the other."""

    def requires(self, features: Set[Feature]) -> set[Feature]:
        return set() if isinstance(self.activation, Gated) else {Feature.PRIMITIVES}

    def build(self, parts: Parts[Tensor]) -> Run[Tensor]:
        addend = self.addend(parts)
        return lambda x, step: parts.summed(addend(x))

    def addend(self, parts: Parts[Tensor]) -> Callable[[Tensor], Tensor]:
        """This rank's term of the sum."""
        *up_names, down_name = (f"{self.name}.{name}" for name in self.names)
        size, span = self.size, parts.shard.span(self.size)
        in_each = self.activation.inputs // len(up_names)
        stored = [parts.projection(n, in_each * size, parts.width, self.bias) for n in up_names]
        ups = [up.outputs(span) for whole in stored for up in whole.split([size] * in_each)]
        up, activate = parts.linear(*ups), self.activation.build(parts, len(span))
        whole = parts.projection(down_name, parts.width, size, self.bias)
        down = parts.linear(parts.addend(whole, span))
        return lambda x: down(activate(up(x)))
