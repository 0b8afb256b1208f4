"""Errors in a step's results that fail only the requests in their rows."""

import numpy as np

from engine.contract import EngineError, StepResult
from engine.scheduling.scheduler import Progress


def rows_not_finite(result: StepResult) -> set[int]:
    finite = result.finite
    if finite is None and result.logprobs is not None:  # All that a 1.0 plugin's sampler shows.
        finite = ~np.isnan(result.logprobs)
    if finite is None or np.count_nonzero(finite) == len(finite):
        return set()
    return set(np.flatnonzero(~finite).tolist())


def check_finite(progress: Progress, bad_rows: set[int]) -> None:
    if not bad_rows.isdisjoint([*progress.prompt_rows, *progress.token_rows]):
        raise EngineError(
            "The model's logits are NaN or infinite for this request. The usual cause is overflow "
            "in float16: use --dtype bfloat16 or float32. Otherwise check the weights."
        )


def differing_rows(results: list[StepResult]) -> set[int]:
    """The rows in which a rank has chosen another token than the first rank."""
    first, rows = results[0].token_ids, set[int]()
    for other in results[1:]:
        rows.update(np.flatnonzero(other.token_ids != first).tolist())
    return rows


def check_agreed(progress: Progress, mismatched_rows: set[int]) -> None:
    """A step that is in flight carries each rank's own choice. A later one gets the first's."""
    if progress.sequence.steps_in_flight and not mismatched_rows.isdisjoint(progress.token_rows):
        raise EngineError(
            "The tensor parallel ranks sampled different tokens for this request. Send it again. "
            "If this recurs, give all ranks the same kind of device and the same software."
        )
