"""Checks with values as extreme as trained models have, in each dtype that holds them."""

import numpy as np

from engine_conformance._running._assertions import Skipped, require
from engine_conformance._running._cases._synthetic import INPUT_VOCAB, language_model
from engine_conformance._running._cases._values import extreme_cases
from engine_conformance._running._checks._registry import CheckList
from engine_conformance._running._fixtures._comparison import assert_correct
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._running._fixtures._sampling import Row, random_seeds, sample_rows
from engine_conformance._running._reference import log_softmax

_TOLERANCE = 1e-2
"""Large values leave less precision, and what they break they break wholly."""
_FIX = "Compute squares, sums and exponentials in float32, and in forms that cannot overflow."

checks = CheckList()


@checks.add(
    "values.norms",
    "norms of huge, tiny and zero rows, with eps down to 1e-12",
    suspect="ops.rms_norm",
    fix=_FIX,
)
def norms(harness: Harness) -> None:
    _in_each_dtype(harness, "norms")


@checks.add(
    "values.activations",
    "huge inputs of activations, `softcap`, `linear` and routers",
    suspect="ops.activation",
    fix=_FIX,
)
def activations(harness: Harness) -> None:
    _in_each_dtype(harness, "activations")


@checks.add(
    "values.scores", "attention scores from -20,480 to 20,480", suspect="attention.attend", fix=_FIX
)
def scores(harness: Harness) -> None:
    _in_each_dtype(harness, "scores")


@checks.add(
    "values.logits",
    "logits near -250 and near 200",
    suspect="sampler.sample",
    fix="Subtract a row's largest logit before `exp`, and drop a token with minus infinity.",
)
def extreme_logits(harness: Harness) -> None:
    size = max(harness.shapes.width(INPUT_VOCAB), harness.shapes.vocab(INPUT_VOCAB))
    table = np.zeros((INPUT_VOCAB, size))
    # Whole numbers up to 256, which every dtype holds.
    table[2], table[3] = -250, 200
    table[2:4, [40, 9, 21]] += 44, 43, 42
    driver = harness.start(harness.model(language_model(harness.shapes, table, np.eye(size))))
    for token in 2, 3:
        row: Row = {"token": token, "temperature": 1, "top_p": 0.8}
        rows = [row | {"seed": seed} for seed in random_seeds(64)]
        results, near = sample_rows(driver, rows, top=3), f"of logits near {table[token, 0]:g}"
        drawn = sorted({int(result.token_ids[index]) for result, index in results})
        require(drawn == [9, 40], f"draws of just [9, 40] in the nucleus {near}", drawn)
        found, wanted = results[0][0].top_logprobs, log_softmax(table[token])[[40, 9, 21]]
        assert found is not None
        require(np.allclose(found, wanted, 0, 0.02), f"the logprobs {wanted} {near}", found[0])


def _in_each_dtype(harness: Harness, kind: str) -> None:
    """The cases of all kinds share a worker in each dtype, unless that fails as a whole."""
    refused = []
    for dtype in harness.under_test.capabilities().dtypes:
        cases = extreme_cases(harness.shapes, dtype)
        every = [case for own in cases.values() for case in own]
        for driver, seqs in harness.shared_runs(every, cases[kind], dtype=dtype):
            assert_correct(driver, seqs, cases[kind], min_tolerance=_TOLERANCE)
        if not harness.models(cases[kind], dtype=dtype):
            refused.append(f"in {dtype}, {harness.refusals(cases[kind], dtype=dtype)}")
    if refused:
        raise Skipped(f"the platform refuses: {'; '.join(refused)}")
