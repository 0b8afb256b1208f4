"""One run of the model on the plugin, in one dtype, beside the reference."""

import sys
from dataclasses import dataclass

import numpy as np

from engine.contract import Feature, WorkerConfig
from engine_conformance._real_model._cpu_reference import Reference
from engine_conformance._real_model._preparing import Model
from engine_conformance._real_model._tolerance import Measure, limit
from engine_conformance._real_model._workload import SeqResult
from engine_conformance._results import UsageError
from engine_conformance._running._reference import Array

_LONG_PROMPT = 32


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Its lists have an array for each sequence, with an entry for each of its rows."""

    model: Model
    config: WorkerConfig
    results: list[SeqResult]
    errors: list[Array]
    """The largest difference among the logprobs of the likeliest tokens; infinite for NaN."""
    noise: list[Array]
    """The same for the reference in bfloat16."""
    likeliest: list[Array]
    """The reference's greedy token."""
    gaps: list[Array]
    """How much less likely the reference finds the plugin's."""
    largest_activation: float

    @property
    def experts(self) -> bool:
        """Any rounding may then give a token another expert, and so one row a large error."""
        return bool(self.model.definition.spec.requires & {Feature.EXPERTS, Feature.ROUTED_EXPERTS})

    @property
    def measures(self) -> tuple[Measure, Measure]:
        error, noise = (_median(np.concatenate(rows)) for rows in (self.errors, self.noise))
        typical = Measure("in the median row", error, limit(noise, self.config.dtype))
        return typical, max(self._of_each_sequence(), key=_severity)

    @property
    def holds(self) -> bool:
        return all(measure.holds for measure in self.measures)

    def wrong_rows(self) -> tuple[int, list[int]]:
        """The sequence that shows the mismatch best, and its wrong positions."""
        typical, worst = self.measures
        index, least = self._of_each_sequence().index(worst), worst.limit
        if worst.holds:
            index = int(np.argmax([np.quantile(rows, 0.25) for rows in self.errors]))
            least = min(typical.limit, self.errors[index].max())
        rows = zip(sorted(self.results[index].rows), self.errors[index], strict=True)
        return index, [position for position, error in rows if error >= least]

    def _of_each_sequence(self) -> list[Measure]:
        worst_noise = np.concatenate(self.noise).max()
        if not self.experts or not np.isfinite(np.concatenate(self.errors)).all():
            allowed = limit(worst_noise, self.config.dtype)
            return [Measure("in the worst row", rows.max(), allowed) for rows in self.errors]
        # Another expert changes as much in any dtype. In a short sequence it moves later rows too.
        is_long = [result.prompt_len >= _LONG_PROMPT for result in self.results]
        noise = [_median(rows) for rows, long in zip(self.noise, is_long, strict=True) if long]
        for_long = limit(max(noise or [worst_noise]), "bfloat16")
        for_short = limit(worst_noise, "bfloat16")
        return [
            Measure("in the worst sequence", _median(rows), for_long if long else for_short)
            for rows, long in zip(self.errors, is_long, strict=True)
        ]

    def tie_limit(self) -> float:
        """Two tokens whose logprobs are so near may change places."""
        worst = np.concatenate(self.noise).max()
        return 2 * limit(worst, "bfloat16" if self.experts else self.config.dtype)


def compare(model: Model, config: WorkerConfig, results: list[SeqResult]) -> Comparison:
    sequences, positions = [r.tokens for r in results], [sorted(r.rows) for r in results]
    exact, rounded = Reference("float32"), Reference("bfloat16")
    for reference in exact, rounded:
        reference.compute(model, config, sequences, positions)
    rows = [result.rows[position] for result in results for position in sorted(result.rows)]
    ids, found = np.stack([r.top_ids for r in rows]), np.stack([r.top_logprobs for r in rows])
    logprobs, rounded_logprobs = (each.logits.log_softmax(-1) for each in (exact, rounded))
    expected, top = logprobs.numpy(), logprobs.topk(ids.shape[1])
    # The first sees a token that is too likely, and the second one that is missing.
    errors = np.maximum(
        _distance(found, np.take_along_axis(expected, ids, 1)), _distance(found, top.values.numpy())
    )
    noise = _distance(rounded_logprobs.gather(1, top.indices).numpy(), top.values.numpy())
    if not np.isfinite(noise).all():
        raise UsageError("--model: on `cpu` its logits are NaN or infinite. Check its weights.")
    chosen = expected[range(len(rows)), [row.token_id for row in rows]]

    def by_sequence(values: Array) -> list[Array]:
        return np.split(values, np.cumsum(list(map(len, positions)))[:-1])

    return Comparison(
        model=model,
        config=config,
        results=results,
        errors=by_sequence(errors),
        noise=by_sequence(noise),
        likeliest=by_sequence(top.indices[:, 0].numpy()),
        gaps=by_sequence(top.values[:, 0].numpy() - chosen),
        largest_activation=exact.largest_activation,
    )


def _distance(found: Array, expected: Array) -> Array:
    with np.errstate(invalid="ignore"):
        distance: Array = np.abs(found - expected).max(1)
    return np.where(np.isfinite(distance), distance, np.inf)


def _median(values: Array) -> float:
    return float(np.median(values))


def _severity(measure: Measure) -> float:
    return float(measure.error) / max(measure.limit, sys.float_info.min)
