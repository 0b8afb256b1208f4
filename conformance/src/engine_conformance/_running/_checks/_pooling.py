"""The check of `Worker.read_outputs`, which embedding models and rerankers need."""

from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from engine.contract import Batch, Feature
from engine_conformance._running._assertions import Skipped, require
from engine_conformance._running._cases._multimodal import encoder_layer
from engine_conformance._running._cases._synthetic import attention_case, projected
from engine_conformance._running._checks._registry import CheckList
from engine_conformance._running._fixtures._batches import Seq, batch_of, steps
from engine_conformance._running._fixtures._comparison import assert_correct
from engine_conformance._running._fixtures._driver import WorkerDriver
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._running._reference import Array

_LONG_INPUT = 300
"""Mean pooling reads a row for each token, which is more than the 256 that sampling needs."""

checks = CheckList()


@checks.add_feature(
    Feature.POOLING,
    "`read_outputs` gives the wanted rows in float32, which outlast later steps",
    suspect="worker.read_outputs",
    fix="Return a copy of the rows at `logit_rows`, without padding, each `output_size` wide.",
)
def pooling(harness: Harness) -> None:
    shapes = harness.shapes
    limits = harness.under_test.limits(
        max_num_seqs=4, max_model_len=_LONG_INPUT, max_num_batched_tokens=_LONG_INPUT
    )
    causal = projected(attention_case("a decoder's layer", shapes.layer(2, 2)), shapes)
    decoder = harness.model(causal, pooling=True)
    if reason := harness.under_test.refusal(decoder.spec, **limits):
        raise Skipped(f"the platform refuses it: {reason}")
    encoder = harness.model(encoder_layer(shapes), pooling=True)
    for model in decoder, encoder:
        if not harness.under_test.refusal(model.spec, **limits):
            driver = harness.start(model, **limits)
            assert_correct(driver, _pooled(driver))
            driver.require_warm()


class _Read(NamedTuple):
    batch: Batch
    places: list[tuple[Seq, int]]
    """Each token's sequence and position."""
    future: Future[Array]
    early: Array | None
    """A copy of the rows from before the next step."""


def _pooled(driver: WorkerDriver) -> list[Seq]:
    """Steps that want every row, each sequence's first and last, and its last alone."""
    overlap = Feature.OVERLAP in driver.config.capabilities.features
    seqs: list[Seq] = []
    reads: list[_Read] = []
    longest = min(_LONG_INPUT, driver.config.max_model_len)
    for lengths, kept in (
        ((21, 1, 33, 9), "all"),
        ((7, 18, 2), "ends"),
        ((12, 5), "last"),
        ((longest,), "all"),
    ):
        driver.free_blocks()
        own = [driver.new_seq(length) for length in lengths]
        for seq in own if Feature.BIDIRECTIONAL_ATTENTION in driver.model.spec.requires else ():
            seq.inputs.add_span(0, len(seq.tokens))
        for chunks in steps(driver.config, {seq: len(seq.tokens) for seq in own}):
            batch = batch_of(chunks, driver.config)
            firsts, lasts = batch.query_start[:-1], batch.query_start[1:] - 1
            fewer = np.union1d(lasts, firsts if kept == "ends" else lasts)
            if kept != "all" and len(fewer) <= len(batch.logit_rows):
                batch = replace(batch, logit_rows=fewer)
            places = [(c.seq, c.seq.done + i) for c in chunks for i in range(c.length)]
            driver.forward(chunks, batch)
            future = driver.read_outputs()
            # With overlap, core may start the next step before it looks.
            early = None if overlap and len(reads) % 2 else driver.outputs(future, batch).copy()
            reads.append(_Read(batch, places, future, early))
        seqs += own
    for batch, places, future, early in reads:
        rows = driver.outputs(future, batch)
        same = early is None or np.array_equal(rows, early, equal_nan=True)
        require(same, "the rows of `read_outputs` outlast later steps", "a later step changed them")
        for index, row in zip(batch.logit_rows, rows, strict=True):
            seq, position = places[index]
            seq.logits[position] = row
    return seqs
