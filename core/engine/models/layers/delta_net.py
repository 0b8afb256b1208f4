"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TypeVar

from engine.models.checkpoints.weights import filled
from engine.models.layers.builder import Builder, Projection
from engine.models.layers.layer import ForwardContext, LayerFn
from engine.models.layers.norm import RmsNorm, rms_norm
from engine.models.layers.recurrent import Recurrence, recur

Tensor = TypeVar("Tensor")

_L2_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Recurrence):
    stored_by_key_head: bool = False
    """The checkpoint has `in_proj_qkvz` and `in_proj_ba`, with each key head's rows together."""

    def build(self, builder: Builder[Tensor]) -> LayerFn[Tensor]:
        ops, spec, size = builder.primitives, self.spec, self.spec.key_size
        keys, values, heads = self._spans(builder.shard)
        spans = keys, keys, values, values, heads, heads
        own = list(map(Projection.slice_outputs, self._projections(builder), spans))
        # Two matmuls, since quantized checkpoints leave the small `b` and `a` unquantized.
        project, project_rates = builder.linear(*own[:4]), builder.linear(*own[4:])
        convolved_heads = self._convolved_heads(builder, "qkv", bias=False)
        # L2 norm, written as an RMS norm over sqrt(size). Queries get another 1 / sqrt(size).
        q_norm, k_norm = (
            rms_norm(builder, filled("l2_norm", factor, size), _L2_EPS / size)
            for factor in (1 / size, size**-0.5)
        )
        time_steps, decay_rates = self._time_steps(builder), self._decay_rates(builder)
        state = next(builder.state_indices)
        norm = RmsNorm(f"{self.name}.norm", self.norm_eps).build(builder, spec.value_size)
        full = builder.projection(
            f"{self.name}.out_proj", builder.hidden_size, spec.heads * spec.value_size
        )
        out = builder.row_parallel_linear(full, values)
        count, width, gate_start = len(heads), len(values), 2 * len(keys) + len(values)

        def run(x: Tensor, context: ForwardContext[Tensor]) -> Tensor:
            projected, rates = project(x), project_rates(x)
            q, k, v = convolved_heads(projected, context)
            beta = ops.unary(ops.to_float32(ops.narrow(rates, 0, count)), "sigmoid")
            decay = ops.binary(time_steps(ops.narrow(rates, count, count)), decay_rates, "multiply")
            result = recur(context).gated_delta_rule(state, q_norm(q), k_norm(k), v, decay, beta)
            gate = builder.ops.activation(ops.narrow(projected, gate_start, width), "silu")
            gated = ops.binary(ops.reshape(norm(result), [width]), gate, "multiply")
            return out(context.needed_rows(gated))

        return run

    def _projections(self, builder: Builder[Tensor]) -> list[Projection]:
        """q, k, v, z (the output gate), b (beta) and a (the time step)."""
        spec = self.spec
        keys, values = spec.key_heads * spec.key_size, spec.heads * spec.value_size

        def stored(name: str, *sizes: int) -> list[Projection]:
            full = builder.projection(
                f"{self.name}.in_proj_{name}", sum(sizes), builder.hidden_size
            )
            if not self.stored_by_key_head:
                return full.split(sizes)
            edges = list(accumulate((size // spec.key_heads for size in sizes), initial=0))
            return [full.select_head_channels(edges[-1], range(*ends)) for ends in pairwise(edges)]

        if self.stored_by_key_head:
            return stored("qkvz", keys, keys, values, values) + stored("ba", spec.heads, spec.heads)
        rates = stored("b", spec.heads) + stored("a", spec.heads)
        return stored("qkv", keys, keys, values) + stored("z", values) + rates
