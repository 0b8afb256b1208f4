"""What the layers with recurrent state share, and the simplest of them."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import TypeVar

from engine.contract import Activation, ConvSpec, Feature, Recur, RecurrenceSpec, Weight
from engine.models.checkpoints.weights import concatenated, cut, derived, reshaped
from engine.models.layers.layer import Cache, ForwardContext, Layer, Run
from engine.models.layers.parts import Parts
from engine.models.sharding import Shard

Tensor = TypeVar("Tensor")


@dataclass(frozen=True, kw_only=True)
class ShortConvolution(Layer):
    """A causal convolution with a gate before it and one after."""

    name: str
    channels: int
    kernel_size: int
    bias: bool

    def requires(self, features: Set[Feature]) -> set[Feature]:
        return {Feature.CAUSAL_CONV, Feature.PRIMITIVES}

    def caches(self, shard: Shard, features: Set[Feature]) -> list[Cache]:
        return [ConvSpec(channels=self.channels // shard.ranks, kernel_size=self.kernel_size)]

    def build(self, parts: Parts[Tensor]) -> Run[Tensor]:
        ops, name, size = parts.primitives, self.name, self.channels
        span = parts.shard.span(size)
        stored = parts.projection(f"{name}.in_proj", 3 * size, parts.width, self.bias)
        linear = parts.linear(*(third.outputs(span) for third in stored.split([size] * 3)))
        convolve = _convolution(parts, f"{name}.conv", size, self.kernel_size, self.bias, [span])
        whole = parts.projection(f"{name}.out_proj", parts.width, size, self.bias)
        out, own = parts.summed_linear(whole, span), len(span)

        def run(x: Tensor, step: ForwardContext[Tensor]) -> Tensor:
            projected = linear(x)
            before, after, x = (ops.narrow(projected, third * own, own) for third in range(3))
            x = ops.binary(convolve(ops.binary(x, before, "multiply"), step), after, "multiply")
            return out(step.wanted_rows(x))

        return run


@dataclass(frozen=True, kw_only=True)
class Recurrence(Layer):
    """Queries, keys and values pass through a short convolution, and then through a recurrence."""

    name: str
    spec: RecurrenceSpec
    """Of all ranks together."""
    kernel_size: int
    activation: Activation
    norm_eps: float

    def requires(self, features: Set[Feature]) -> set[Feature]:
        return {Feature(self.spec.kind), Feature.CAUSAL_CONV, Feature.PRIMITIVES}

    def caches(self, shard: Shard, features: Set[Feature]) -> list[Cache]:
        own = shard.recurrence(self.spec)
        channels = 2 * own.key_heads * own.key_size + own.heads * own.value_size
        return [ConvSpec(channels=channels, kernel_size=self.kernel_size), own]

    def _spans(self, shard: Shard) -> tuple[range, range, range]:
        """This rank's channels of the keys, those of the values, and its heads."""
        spec = self.spec
        keys = shard.head_span(spec.key_heads, spec.key_size)
        return keys, shard.span(spec.heads * spec.value_size), shard.span(spec.heads)

    def _convolved_heads(
        self, parts: Parts[Tensor], order: str, bias: bool
    ) -> Callable[[Tensor, ForwardContext[Tensor]], Sequence[Tensor]]:
        """From the start of the projection to the three kinds of heads, ordered as in `qkv`."""
        ops, own = parts.primitives, parts.shard.recurrence(self.spec)
        keys, values, _ = self._spans(parts.shard)
        spans, shapes, stored = [], [], 0
        for letter in order:
            span = values if letter == "v" else keys
            spans.append(range(stored + span.start, stored + span.stop))
            whole, size = self.spec.key_heads, own.key_size
            if letter == "v":
                whole, size = self.spec.heads, own.value_size
            shapes.append([len(span) // size, size])
            stored += whole * size
        starts = [sum(map(len, spans[:index])) for index in range(4)]
        convolve = _convolution(parts, f"{self.name}.conv1d", stored, self.kernel_size, bias, spans)

        def heads(projected: Tensor, step: ForwardContext[Tensor]) -> list[Tensor]:
            x = convolve(ops.narrow(projected, 0, starts[3]), step)
            x = parts.ops.activation(x, self.activation)
            return [
                ops.reshape(ops.narrow(x, starts[index], len(spans[index])), shapes[index])
                for index in range(3)
            ]

        return heads

    def _of_each_head(self, parts: Parts[Tensor], name: str) -> Weight:
        heads = self.spec.heads
        return cut(parts.take(f"{self.name}.{name}", heads), parts.shard.span(heads))

    def _decay_rates(self, parts: Parts[Tensor]) -> Tensor:
        rates = derived(self._of_each_head(parts, "A_log"), lambda log: -log.float().exp())
        return parts.primitives.float32_constant(rates)

    def _time_steps(self, parts: Parts[Tensor]) -> Callable[[Tensor], Tensor]:
        ops = parts.primitives
        bias = ops.float32_constant(self._of_each_head(parts, "dt_bias"))
        return lambda x: ops.unary(ops.binary(ops.to_float32(x), bias, "add"), "softplus")


def recur(step: ForwardContext[Tensor]) -> Recur[Tensor]:
    assert step.inputs.recur is not None, "a worker with states must fill in ModelInputs.recur"
    return step.inputs.recur


def _convolution(
    parts: Parts[Tensor], name: str, channels: int, taps: int, bias: bool, spans: Sequence[range]
) -> Callable[[Tensor, ForwardContext[Tensor]], Tensor]:
    """Over these spans of the stored channels."""

    def place(whole: Weight) -> Tensor:
        return parts.ops.constant(concatenated([cut(whole, span) for span in spans]))

    weight = place(reshaped(parts.take(f"{name}.weight", channels, 1, taps), channels, taps))
    offset = place(parts.take(f"{name}.bias", channels)) if bias else None
    state = next(parts.state_indices)
    return lambda x, step: recur(step).causal_conv(state, x, weight, offset)
