"""The requests and the step loop of a pooling model."""

from typing import Any

import numpy as np

from engine._outputs import RequestOutput
from engine._params import SamplingParams
from engine.contract import EngineError
from engine.models.pooling.pooler import Pooler
from engine.runtime.loop import StepLoop
from engine.runtime.pooling.inputs import PoolingInput
from engine.runtime.request import Delta, OutputProcessor, Request
from engine.scheduling.pooling import PoolingScheduler
from engine.scheduling.prompt import Prompt
from engine.scheduling.scheduler import ScheduledStep
from engine.scheduling.sequence import Sequence

_NO_OUTPUT = SamplingParams(max_tokens=0, temperature=0)


def pooling_request(
    request_id: str, pooler: Pooler, given: PoolingInput, prompt: Prompt, priority: int
) -> Request:
    """It gets one update, by which time it has its `pooled` row."""
    tokens = prompt.tokens
    output = RequestOutput(request_id=request_id, prompt=None, prompt_token_ids=tokens, outputs=[])
    sequence = Sequence(
        prompt=prompt,
        params=_NO_OUTPUT,
        max_tokens=0,
        stop_ids=frozenset(),
        seed=0,
        priority=priority,
        pooled_rows=pooler.rows(len(tokens), given.first_pooled) if pooler.whole else (),
        second_segment=given.second_segment,
    )
    request = Request(_NO_OUTPUT, output, None)
    request.choices.append(OutputProcessor(request, sequence))
    return request


class PoolingLoop(StepLoop):
    scheduler: PoolingScheduler

    def _launch(self, step: ScheduledStep) -> None:
        self._in_flight.append((step, self._executor.pool(step.batch)))

    def _sample_late(self) -> None:
        """Nothing is sampled."""

    def _complete(self, step: ScheduledStep, results: list[Any]) -> None:
        vectors = results[0]
        finite = np.isfinite(vectors).all(axis=1).tolist()
        for row, sequence in self.scheduler.update_pooled(step):
            entry = self._open.pop(sequence)
            if not finite[row]:
                self._undelivered.append((entry, _not_finite()))
                continue
            output = entry.request.output
            entry.request.pooled = vectors[row]
            output.num_cached_tokens = sequence.cached_tokens or 0
            output.outputs[0].finish_reason = "stop"
            self._undelivered.append((entry, Delta(0, "", [], None, "stop")))


def _not_finite() -> EngineError:
    return EngineError(
        "The model's output is NaN or infinite for this input. The usual cause is overflow in "
        "float16: use --dtype bfloat16 or float32. Otherwise check the weights."
    )
