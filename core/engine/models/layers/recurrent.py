"""Layers with recurrent state: LFM2's short convolution, and the base of Mamba 2 and DeltaNet."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import TypeVar

from engine.contract import Activation, ConvSpec, Feature, Recur, RecurrenceSpec, Weight
from engine.models.checkpoints.weights import concatenated, derived, reshaped, sliced
from engine.models.layers.builder import Builder
from engine.models.layers.layer import Cache, ForwardContext, Layer, LayerFn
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

    def build(self, builder: Builder[Tensor]) -> LayerFn[Tensor]:
        ops, name, size = builder.primitives, self.name, self.channels
        span = builder.shard.span(size)
        stored = builder.projection(f"{name}.in_proj", 3 * size, builder.hidden_size, self.bias)
        linear = builder.linear(*(third.slice_outputs(span) for third in stored.split([size] * 3)))
        convolve = _convolution(builder, f"{name}.conv", size, self.kernel_size, self.bias, [span])
        full = builder.projection(f"{name}.out_proj", builder.hidden_size, size, self.bias)
        out, own = builder.row_parallel_linear(full, span), len(span)

        def run(x: Tensor, context: ForwardContext[Tensor]) -> Tensor:
            projected = linear(x)
            before, after, x = (ops.narrow(projected, third * own, own) for third in range(3))
            x = ops.binary(convolve(ops.binary(x, before, "multiply"), context), after, "multiply")
            return out(context.needed_rows(x))

        return run


@dataclass(frozen=True, kw_only=True)
class Recurrence(Layer):
    """Queries, keys and values pass through a short convolution, and then through a recurrence."""

    name: str
    spec: RecurrenceSpec
    """Before sharding."""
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
        """This rank's key channels, value channels and heads."""
        spec = self.spec
        keys = shard.head_span(spec.key_heads, spec.key_size)
        return keys, shard.span(spec.heads * spec.value_size), shard.span(spec.heads)

    def _convolved_heads(
        self, builder: Builder[Tensor], order: str, bias: bool
    ) -> Callable[[Tensor, ForwardContext[Tensor]], Sequence[Tensor]]:
        """Convolves the leading channels of the input projection, and splits them into heads.

        `order` is their order in the checkpoint, such as "qkv".
        """
        ops, own = builder.primitives, builder.shard.recurrence(self.spec)
        keys, values, _ = self._spans(builder.shard)
        spans, shapes, stored = [], [], 0
        for letter in order:
            span = values if letter == "v" else keys
            spans.append(range(stored + span.start, stored + span.stop))
            full, size = self.spec.key_heads, own.key_size
            if letter == "v":
                full, size = self.spec.heads, own.value_size
            shapes.append([len(span) // size, size])
            stored += full * size
        starts = [sum(map(len, spans[:index])) for index in range(4)]
        convolve = _convolution(
            builder, f"{self.name}.conv1d", stored, self.kernel_size, bias, spans
        )

        def heads(projected: Tensor, context: ForwardContext[Tensor]) -> list[Tensor]:
            x = convolve(ops.narrow(projected, 0, starts[3]), context)
            x = builder.ops.activation(x, self.activation)
            return [
                ops.reshape(ops.narrow(x, starts[index], len(spans[index])), shapes[index])
                for index in range(3)
            ]

        return heads

    def _per_head(self, builder: Builder[Tensor], name: str) -> Weight:
        heads = self.spec.heads
        return sliced(builder.take(f"{self.name}.{name}", heads), builder.shard.span(heads))

    def _decay_rates(self, builder: Builder[Tensor]) -> Tensor:
        rates = derived(self._per_head(builder, "A_log"), lambda log: -log.float().exp())
        return builder.primitives.float32_constant(rates)

    def _time_steps(self, builder: Builder[Tensor]) -> Callable[[Tensor], Tensor]:
        ops = builder.primitives
        bias = ops.float32_constant(self._per_head(builder, "dt_bias"))
        return lambda x: ops.unary(ops.binary(ops.to_float32(x), bias, "add"), "softplus")


def recur(context: ForwardContext[Tensor]) -> Recur[Tensor]:
    assert context.inputs.recur is not None, "a worker with states must fill in ModelInputs.recur"
    return context.inputs.recur


def _convolution(
    builder: Builder[Tensor],
    name: str,
    channels: int,
    kernel_size: int,
    bias: bool,
    spans: Sequence[range],
) -> Callable[[Tensor, ForwardContext[Tensor]], Tensor]:
    """A depthwise causal convolution over these slices of the stored channels."""

    def place(full: Weight) -> Tensor:
        return builder.ops.constant(concatenated([sliced(full, span) for span in spans]))

    weight = place(
        reshaped(builder.take(f"{name}.weight", channels, 1, kernel_size), channels, kernel_size)
    )
    offset = place(builder.take(f"{name}.bias", channels)) if bias else None
    state = next(builder.state_indices)
    return lambda x, context: recur(context).causal_conv(state, x, weight, offset)
