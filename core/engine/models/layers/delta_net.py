"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TypeVar

from engine.models.checkpoints.weights import filled
from engine.models.layers.layer import ForwardContext, Run
from engine.models.layers.norm import Norm, rms_norm
from engine.models.layers.parts import Parts, Projection
from engine.models.layers.recurrent import Recurrence, recur

Tensor = TypeVar("Tensor")

_L2_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Recurrence):
    stored_by_key_head: bool = False
    """The checkpoint has `in_proj_qkvz` and `in_proj_ba`, with each key head's rows together."""

    def build(self, parts: Parts[Tensor]) -> Run[Tensor]:
        ops, spec, size = parts.primitives, self.spec, self.spec.key_size
        keys, values, heads = self._spans(parts.shard)
        spans = keys, keys, values, values, heads, heads
        own = list(map(Projection.outputs, self._projections(parts), spans))
        # Apart, since quantized checkpoints leave the two small ones as they are.
        project, project_rates = parts.linear(*own[:4]), parts.linear(*own[4:])
        convolved_heads = self._convolved_heads(parts, "qkv", bias=False)
        # An RMS norm is an L2 norm times the root of the size. Queries are divided by that again.
        q_norm, k_norm = (
            rms_norm(parts, filled("l2_norm", factor, size), _L2_EPS / size)
            for factor in (1 / size, size**-0.5)
        )
        time_steps, decay_rates = self._time_steps(parts), self._decay_rates(parts)
        state = next(parts.state_indices)
        norm = Norm(f"{self.name}.norm", self.norm_eps).build(parts, spec.value_size)
        whole = parts.projection(f"{self.name}.out_proj", parts.width, spec.heads * spec.value_size)
        out = parts.summed_linear(whole, values)
        count, width, gate_start = len(heads), len(values), 2 * len(keys) + len(values)

        def run(x: Tensor, step: ForwardContext[Tensor]) -> Tensor:
            projected, rates = project(x), project_rates(x)
            q, k, v = convolved_heads(projected, step)
            beta = ops.unary(ops.to_float32(ops.narrow(rates, 0, count)), "sigmoid")
            decay = ops.binary(time_steps(ops.narrow(rates, count, count)), decay_rates, "multiply")
            result = recur(step).gated_delta_rule(state, q_norm(q), k_norm(k), v, decay, beta)
            gate = parts.ops.activation(ops.narrow(projected, gate_start, width), "silu")
            gated = ops.binary(ops.reshape(norm(result), [width]), gate, "multiply")
            return out(step.wanted_rows(gated))

        return run

    def _projections(self, parts: Parts[Tensor]) -> list[Projection]:
        """Queries, keys, values, the output's gate, beta, and the time step."""
        spec = self.spec
        keys, values = spec.key_heads * spec.key_size, spec.heads * spec.value_size

        def stored(name: str, *sizes: int) -> list[Projection]:
            whole = parts.projection(f"{self.name}.in_proj_{name}", sum(sizes), parts.width)
            if not self.stored_by_key_head:
                return whole.split(sizes)
            edges = list(accumulate((size // spec.key_heads for size in sizes), initial=0))
            return [whole.within_heads(edges[-1], range(*ends)) for ends in pairwise(edges)]

        if self.stored_by_key_head:
            return stored("qkvz", keys, keys, values, values) + stored("ba", spec.heads, spec.heads)
        rates = stored("b", spec.heads) + stored("a", spec.heads)
        return stored("qkv", keys, keys, values) + stored("z", values) + rates
