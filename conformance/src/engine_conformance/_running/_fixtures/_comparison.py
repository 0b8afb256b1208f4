"""Compares what a worker computed with the reference."""

from collections.abc import Sequence

import numpy as np

from engine_conformance._running._assertions import Failed
from engine_conformance._running._cases._synthetic import Case
from engine_conformance._running._fixtures._batches import Seq
from engine_conformance._running._fixtures._driver import WorkerDriver

TOLERANCE = {"float32": 2e-4, "float16": 1e-2, "bfloat16": 6e-2}
"""An error may be this share of 1 plus the value's size: several roundings of that dtype."""


def assert_correct(
    driver: WorkerDriver,
    seqs: Sequence[Seq],
    cases: Sequence[Case] = (),
    setting: str = "",
    min_tolerance: float = 0,
) -> None:
    """Every logit that the worker gave, in the columns of these cases or of all, is right."""
    tolerance, wrong = max(min_tolerance, TOLERANCE[driver.config.dtype]), {}
    for seq in seqs:
        positions = sorted(seq.logits)
        expected = driver.model.expected(seq.tokens, seq.rope_offset, positions, seq.inputs)
        found = np.stack([seq.logits[position] for position in positions])
        near = np.abs(found - expected) <= tolerance * (1 + np.abs(expected))
        if near.all():
            continue
        for case in [own for own in driver.model.cases if own in cases or not cases]:
            columns = driver.model.columns[case.name]
            if case.name not in wrong and not near[:, columns].all():
                row, column = np.argwhere(~near[:, columns])[0]
                at = row, columns.start + column
                wrong[case.name] = (
                    f"{case.name}: {found[at]:.5g} for {expected[at]:.5g}, first at position "
                    f"{positions[row]} of {len(seq.tokens)} tokens, column {column}"
                )
    if wrong:
        raise Failed(
            f"the float32 reference's values, to {tolerance:g} in {driver.config.dtype}{setting}",
            "\n".join(wrong.values()),
        )
