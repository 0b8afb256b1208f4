"""Mamba 2. Its groups are the key heads, and its x, B and C the values, keys and queries."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from engine.models.checkpoints.weights import concatenated, cut, derived, filled
from engine.models.layers.layer import ForwardContext, Run
from engine.models.layers.norm import Norm, rms_norm
from engine.models.layers.parts import Parts
from engine.models.layers.recurrent import Recurrence, recur

Tensor = TypeVar("Tensor")


@dataclass(frozen=True, kw_only=True)
class Mamba2(Recurrence):
    bias: bool
    conv_bias: bool
    time_step_limit: tuple[float, ...] = (0.0, math.inf)

    def build(self, parts: Parts[Tensor]) -> Run[Tensor]:
        ops, spec, name = parts.primitives, self.spec, self.name
        keys, values, heads = self._spans(parts.shard)
        inner, key_width = spec.heads * spec.value_size, spec.key_heads * spec.key_size
        sizes = [inner, inner, key_width, key_width, spec.heads]
        stored = parts.projection(f"{name}.in_proj", sum(sizes), parts.width, self.bias)
        z, v, k, q, dt = stored.split(sizes)
        project = parts.linear(
            v.outputs(values),
            k.outputs(keys),
            q.outputs(keys),
            z.outputs(values),
            dt.outputs(heads),
        )
        convolved_heads = self._convolved_heads(parts, "vkq", self.conv_bias)
        time_steps, decay_rates = self._limited_time_steps(parts), self._decay_rates(parts)
        count, width, gate_start = len(heads), len(values), len(values) + 2 * len(keys)
        d = self._of_each_head(parts, "D")
        skip = parts.ops.constant(derived(d, lambda d: d.repeat_interleave(spec.value_size), width))
        state, norm = next(parts.state_indices), self._norm_by_group(parts)
        whole = parts.projection(f"{name}.out_proj", parts.width, inner, self.bias)
        out = parts.summed_linear(whole, values)

        def run(x: Tensor, step: ForwardContext[Tensor]) -> Tensor:
            projected = project(x)
            v, k, q = convolved_heads(projected, step)
            dt = time_steps(ops.narrow(projected, gate_start + width, count))
            scanned = recur(step).selective_scan(state, q, k, v, dt, decay_rates)
            skipped = ops.binary(ops.reshape(v, [width]), skip, "multiply")
            result = parts.ops.add(ops.reshape(scanned, [width]), skipped)
            gate = parts.ops.activation(ops.narrow(projected, gate_start, width), "silu")
            return out(norm(step.wanted_rows(ops.binary(result, gate, "multiply"))))

        return run

    def _limited_time_steps(self, parts: Parts[Tensor]) -> Callable[[Tensor], Tensor]:
        ops, time_steps, (low, high) = (
            parts.primitives,
            self._time_steps(parts),
            self.time_step_limit,
        )

        def limited(x: Tensor) -> Tensor:
            dt = time_steps(x)
            dt = ops.binary(dt, low, "maximum") if low > 0 else dt
            return ops.binary(dt, high, "minimum") if high < math.inf else dt

        return limited

    def _norm_by_group(self, parts: Parts[Tensor]) -> Callable[[Tensor], Tensor]:
        ops, spec = parts.primitives, self.spec
        inner = spec.heads * spec.value_size
        size, span = inner // spec.key_heads, parts.shard.span(inner)
        stored = cut(parts.take(f"{self.name}.norm.weight", inner), span)
        if len(span) == size:
            return rms_norm(parts, stored, self.norm_eps)
        weight, width = parts.ops.constant(stored), len(span)
        if width < size:
            across = self._norm_across_ranks(parts)
            return lambda x: ops.binary(across(x), weight, "multiply")
        norm = Norm(None, self.norm_eps).build(parts, size)

        def normed(x: Tensor) -> Tensor:
            x = ops.reshape(norm(ops.reshape(x, [width // size, size])), [width])
            return ops.binary(x, weight, "multiply")

        return normed

    def _norm_across_ranks(self, parts: Parts[Tensor]) -> Callable[[Tensor], Tensor]:
        """With fewer groups than ranks, a group lies on several."""
        ops, groups, eps = parts.primitives, self.spec.key_heads, self.norm_eps
        inner = self.spec.heads * self.spec.value_size
        size, own = inner // groups, parts.shard.rank * groups // parts.shard.ranks
        # A weight picks out this rank's group: an offset would give each rank its own graph.
        shares = [filled("share", (group == own) / size, size) for group in range(groups)]
        of_own_group = ops.float32_constant(concatenated(shares))

        def normed(x: Tensor) -> Tensor:
            whole = ops.to_float32(parts.gathered(x, inner))
            squares = ops.binary(whole, whole, "multiply")
            mean = ops.sum(ops.binary(squares, of_own_group, "multiply"))
            return ops.binary(x, ops.unary(ops.binary(mean, eps, "add"), "rsqrt"), "multiply")

        return normed
