"""The reference: the model on the `cpu` platform, in one step over whole sequences.

A matrix is read when it is used and then dropped, so the model need not fit the host's memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from engine.contract import DType, ModelInputs, ModelOutputs, Weight, WorkerConfig
from engine_conformance._core import load_installed, this_host
from engine_conformance._real_model._intercepting import Interceptor, Op, StepFunction
from engine_conformance._real_model._preparing import Model
from engine_conformance._real_model._workload import loaded
from engine_conformance._results import UsageError
from engine_conformance._running._fixtures._batches import Chunk, batch_of

_SLAB_VALUES = 1 << 24
_GROWING_OPS = ("linear", "gated_activation", "add", "add_rms_norm", "scale")


@dataclass(eq=False)
class Unread:
    weight: Weight
    place: Op


class Reference(Interceptor):
    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.logits = torch.empty(0)
        self.largest_activation = 0.0
        self._is_warm = False

    def compute(
        self,
        model: Model,
        like: WorkerConfig,
        sequences: Sequence[list[int]],
        positions: Sequence[Sequence[int]],
    ) -> None:
        """Sets `logits`, for these positions of each sequence, in the form that `like` has."""
        cpu = load_installed("cpu")
        probe = cpu.probe(this_host())
        config = replace(like, dtype=self.dtype, probe=probe, options={}, simulate=False)
        config = replace(config, capabilities=cpu.capabilities(probe, like.model, config))
        try:
            with loaded(cpu, config, self.around(model.source(config)), sequences) as ready:
                batch = batch_of([Chunk(seq, len(seq.tokens)) for seq in ready.seqs], config)
                starts = zip(batch.query_start, positions, strict=False)
                rows = np.concatenate([start + np.array(each) for start, each in starts])
                self.begin(len(batch.token_ids), len(rows))
                ready.worker.forward(replace(batch, logit_rows=rows.astype(np.int32)))
        except Exception as error:
            raise UsageError(
                f"--model: the reference cannot run on this host ({type(error).__name__}: {error})."
                " Free some memory, or name a smaller model."
            ) from error

    def begin(self, tokens: int, rows: int) -> None:
        """The worker is warm, and the next step is the one that counts."""
        self._is_warm = True

    def run(self, step: StepFunction, inputs: ModelInputs[Any]) -> ModelOutputs[Any]:
        if not self._is_warm:
            return ModelOutputs(logits=torch.empty(0))
        outputs = super().run(step, inputs)
        self.logits = outputs.logits.float()
        return outputs

    def place(self, name: str, op: Op, weight: Weight) -> Any:
        return Unread(weight, op) if name == "matrix" or weight.role == "experts" else op(weight)

    def call(self, name: str, op: Op, arguments: Sequence[Any]) -> Any:
        dtype = getattr(torch, self.dtype)
        if name == "embedding":
            result = arguments[1].weight.read()[arguments[0]].to(dtype)
        elif name == "linear":
            result = _linear(*arguments)
        else:
            result = op(*(x.place(x.weight) if isinstance(x, Unread) else x for x in arguments))
        # The second result of `add_rms_norm` is the residual, where the largest values are.
        last = result[-1] if isinstance(result, tuple) else result
        if name in _GROWING_OPS:
            self.largest_activation = max(self.largest_activation, float(last.abs().max()))
        return result


def _linear(x: torch.Tensor, matrix: Unread, bias: torch.Tensor | None) -> torch.Tensor:
    """It rounds as a 16-bit product does, and is quick on processors that have none."""
    slabs = matrix.weight.read().split(max(1, _SLAB_VALUES // x.shape[1]))
    wide = x.float()
    product = torch.cat([functional.linear(wide, s.to(x.dtype).float()) for s in slabs], dim=1)
    return (product if bias is None else product + bias).to(x.dtype)
