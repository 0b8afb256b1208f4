"""Samples many rows of logits, each with settings of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.contract import Adjustment, StepResult
from engine_conformance._running._fixtures._batches import Seq, sampling_of, steps
from engine_conformance._running._fixtures._driver import WorkerDriver

Row = dict[str, Any]
"""As `sampling_of` takes it, and the `token` whose logits it has."""


def sample_rows(
    driver: WorkerDriver, rows: list[Row], top: int | None = None
) -> list[tuple[StepResult, int]]:
    """Results are read only after all steps, since their arrays must outlast later ones."""
    sampled: list[tuple[StepResult, int]] = []
    while left := rows[len(sampled) :][: driver.config.max_model_len]:
        driver.free_blocks()
        seq = Seq([row["token"] for row in left], driver.new_seq(len(left)).blocks)
        for chunks in steps(driver.config, {seq: len(left)}, every_row=True):
            own = left[seq.done :][: chunks[0].rows]
            sampling = sampling_of(own, top, driver.model.spec.vocab_size)
            result = driver.result(driver.submit(chunks, sampling), sampling)
            sampled += [(result, row) for row in range(chunks[0].rows)]
    return sampled


def random_seeds(count: int) -> list[int]:
    return list(map(int, np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)))


def adjusted(
    repeated: Sequence[int] = (),
    penalty: float = 1,
    bias: dict[int, float] | None = None,
    allowed: list[int] | None = None,
) -> Row:
    def adjustment(row: int, vocab: int) -> Adjustment:
        words = None
        if allowed is not None:
            bits = np.isin(np.arange(-(-vocab // 32) * 32), allowed)
            words = np.packbits(bits, bitorder="little").view("<i4")
        return Adjustment(
            row=row,
            repeated_ids=np.array(repeated, np.int32),
            repetition_penalty=penalty,
            bias_ids=np.array(list(bias or {}), np.int32),
            bias=np.array(list((bias or {}).values()), np.float32),
            allowed=words,
        )

    return {"adjustment": adjustment}
