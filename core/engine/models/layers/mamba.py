"""Mamba 2. Its groups are the key heads, and its x, B and C the values, keys and queries."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from engine.models.checkpoints.weights import concatenated, derived, filled, sliced
from engine.models.layers.builder import Builder
from engine.models.layers.layer import ForwardContext, LayerFn
from engine.models.layers.norm import RmsNorm, rms_norm
from engine.models.layers.recurrent import Recurrence, recur

Tensor = TypeVar("Tensor")


@dataclass(frozen=True, kw_only=True)
class Mamba2(Recurrence):
    bias: bool
    conv_bias: bool
    time_step_limit: tuple[float, ...] = (0.0, math.inf)

    def build(self, builder: Builder[Tensor]) -> LayerFn[Tensor]:
        ops, spec, name = builder.primitives, self.spec, self.name
        keys, values, heads = self._spans(builder.shard)
        inner, key_width = spec.heads * spec.value_size, spec.key_heads * spec.key_size
        sizes = [inner, inner, key_width, key_width, spec.heads]
        stored = builder.projection(f"{name}.in_proj", sum(sizes), builder.hidden_size, self.bias)
        z, v, k, q, dt = stored.split(sizes)
        project = builder.linear(
            v.slice_outputs(values),
            k.slice_outputs(keys),
            q.slice_outputs(keys),
            z.slice_outputs(values),
            dt.slice_outputs(heads),
        )
        convolved_heads = self._convolved_heads(builder, "vkq", self.conv_bias)
        time_steps, decay_rates = self._limited_time_steps(builder), self._decay_rates(builder)
        count, width, gate_start = len(heads), len(values), len(values) + 2 * len(keys)
        d = self._per_head(builder, "D")
        skip = builder.ops.constant(
            derived(d, lambda d: d.repeat_interleave(spec.value_size), width)
        )
        state, norm = next(builder.state_indices), self._norm_by_group(builder)
        full = builder.projection(f"{name}.out_proj", builder.hidden_size, inner, self.bias)
        out = builder.row_parallel_linear(full, values)

        def run(x: Tensor, context: ForwardContext[Tensor]) -> Tensor:
            projected = project(x)
            v, k, q = convolved_heads(projected, context)
            dt = time_steps(ops.narrow(projected, gate_start + width, count))
            scanned = recur(context).selective_scan(state, q, k, v, dt, decay_rates)
            skipped = ops.binary(ops.reshape(v, [width]), skip, "multiply")
            result = builder.ops.add(ops.reshape(scanned, [width]), skipped)
            gate = builder.ops.activation(ops.narrow(projected, gate_start, width), "silu")
            return out(norm(context.needed_rows(ops.binary(result, gate, "multiply"))))

        return run

    def _limited_time_steps(self, builder: Builder[Tensor]) -> Callable[[Tensor], Tensor]:
        ops, time_steps = builder.primitives, self._time_steps(builder)
        low, high = self.time_step_limit

        def limited(x: Tensor) -> Tensor:
            dt = time_steps(x)
            dt = ops.binary(dt, low, "maximum") if low > 0 else dt
            return ops.binary(dt, high, "minimum") if high < math.inf else dt

        return limited

    def _norm_by_group(self, builder: Builder[Tensor]) -> Callable[[Tensor], Tensor]:
        ops, spec = builder.primitives, self.spec
        inner = spec.heads * spec.value_size
        size, span = inner // spec.key_heads, builder.shard.span(inner)
        stored = sliced(builder.take(f"{self.name}.norm.weight", inner), span)
        if len(span) == size:
            return rms_norm(builder, stored, self.norm_eps)
        weight, width = builder.ops.constant(stored), len(span)
        if width < size:
            across = self._norm_across_ranks(builder)
            return lambda x: ops.binary(across(x), weight, "multiply")
        norm = RmsNorm(None, self.norm_eps).build(builder, size)

        def normed(x: Tensor) -> Tensor:
            x = ops.reshape(norm(ops.reshape(x, [width // size, size])), [width])
            return ops.binary(x, weight, "multiply")

        return normed

    def _norm_across_ranks(self, builder: Builder[Tensor]) -> Callable[[Tensor], Tensor]:
        """With fewer groups than ranks, one group's norm spans several ranks."""
        ops, groups, eps = builder.primitives, self.spec.key_heads, self.norm_eps
        inner = self.spec.heads * self.spec.value_size
        size, own = inner // groups, builder.shard.rank * groups // builder.shard.ranks
        # A mask selects this rank's group: an offset would give each rank its own graph.
        shares = [filled("share", (group == own) / size, size) for group in range(groups)]
        of_own_group = ops.float32_constant(concatenated(shares))

        def normed(x: Tensor) -> Tensor:
            full = ops.to_float32(builder.all_gather(x, inner))
            squares = ops.binary(full, full, "multiply")
            mean = ops.sum(ops.binary(squares, of_own_group, "multiply"))
            return ops.binary(x, ops.unary(ops.binary(mean, eps, "add"), "rsqrt"), "multiply")

        return normed
