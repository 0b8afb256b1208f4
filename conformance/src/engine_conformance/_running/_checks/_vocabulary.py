"""Checks with a vocabulary as large as Gemma's."""

from dataclasses import replace
from functools import cache

import numpy as np

from engine.contract import Feature
from engine_conformance._running._assertions import require
from engine_conformance._running._cases._synthetic import SyntheticModel, language_model
from engine_conformance._running._checks._registry import CheckList
from engine_conformance._running._checks._sizes import SIZE_FIX
from engine_conformance._running._fixtures._batches import Chunk, Seq, batch_of, sampling_of
from engine_conformance._running._fixtures._comparison import TOLERANCE
from engine_conformance._running._fixtures._driver import WorkerDriver
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._running._fixtures._sampling import Row, adjusted, random_seeds, sample_rows
from engine_conformance._running._reference import Array, log_softmax, rounded
from engine_conformance._shapes import Shapes

_VOCAB = 262_208
_IDS = (3, 259, 2_051, 32_771, 65_539, 131_075, _VOCAB - 1)
_DRAWS = 14
_SPREAD = 25
"""About twice the deviation of the logits. Their errors grow with it."""


checks = CheckList()


@checks.add(
    "size.token-ids",
    "ids up to 262,207, in and out of a tied embedding",
    suspect="worker.forward",
    fix=SIZE_FIX,
)
def token_ids(harness: Harness) -> None:
    driver = harness.start(_tied_model(harness.shapes))
    for token, chosen in zip(_IDS, _chosen(driver, [{"token": id} for id in _IDS]), strict=True):
        require(
            chosen == token,
            f"token {token:,} after token {token:,}, in a model that repeats its input",
            f"token {chosen:,}",
        )
    logits, first = driver.model.expected(_IDS[:1])[0], {"token": _IDS[0]}
    for result, row in sample_rows(driver, [first | {"forced_id": id} for id in _IDS], top=20):
        assert result.logprobs is not None and result.ranks is not None
        assert result.top_ids is not None and result.top_logprobs is not None
        _are_logprobs(
            driver, logits, result.token_ids[row : row + 1], result.logprobs[row : row + 1]
        )
        _are_logprobs(driver, logits, result.top_ids[row], result.top_logprobs[row])
        _are_logprobs(driver, logits, np.argsort(-logits)[:20], result.top_logprobs[row])
        token = result.token_ids[row]
        least, most = _ranks(driver, logits, token)
        rank = result.ranks[row]
        require(least <= rank <= most, f"a rank from {least:,} to {most:,} for {token:,}", rank)
    last, high = _IDS[-1], _IDS[-3]
    cases = {
        "forced_ids": (first | {"forced_id": high}, high),
        "a bias": (first | adjusted(bias={high: 300, 7: 1}), high),
        "a mask": (first | adjusted(allowed=[last]), last),
        "a penalty": ({"token": high} | adjusted([high], 100, {last: 40}, [high, last]), last),
    }
    chosen_ids = _chosen(driver, [row for row, _ in cases.values()])
    for (name, (_, wanted)), chosen in zip(cases.items(), chosen_ids, strict=True):
        require(chosen == wanted, f"token {wanted:,} with {name}", f"token {chosen:,}")
    if Feature.OVERLAP in driver.config.capabilities.features:
        _carries(driver, high)


@checks.add(
    "size.top-k", "top-k and nuclei of up to 150,000 tokens", suspect="sampler.sample", fix=SIZE_FIX
)
def large_samples(harness: Harness) -> None:
    """At a temperature so high that all tokens that a filter keeps are about as likely."""
    driver = harness.start(_tied_model(harness.shapes))
    logits = driver.model.expected(_IDS[:1])[0]
    hot: Row = {"token": _IDS[0], "temperature": 1000}
    shares = np.exp(log_softmax(np.sort(logits.astype(np.float64))[::-1] / 1000))
    cases: list[tuple[Row, int]] = [
        ({"top_k": 300}, 300),
        ({"top_k": 70_000}, 70_000),
        ({"top_p": 0.6}, int(np.searchsorted(shares.cumsum(), 0.601))),
        ({}, len(logits)),
    ]
    for fields, kept in cases:
        drawn = _chosen(driver, [hot | fields | {"seed": seed} for seed in random_seeds(_DRAWS)])
        least, most = np.array([_ranks(driver, logits, token) for token in drawn]).T
        require(
            least.max() <= kept and most.max() > kept / 3 and max(drawn) > len(logits) / 3,
            f"with {fields or 'no filter'}, draws from all over the {kept:,} likeliest tokens",
            f"the tokens {drawn}, of ranks {least.tolist()}",
        )
    # Noise with few bits is infinite for some token of so many.
    usual = [{"token": _IDS[1], "temperature": 1, "seed": seed} for seed in random_seeds(4)]
    drawn = _chosen(driver, usual)
    require(set(drawn) == {_IDS[1]}, f"token {_IDS[1]}, beside which all others vanish", drawn)


@cache
def _tied_model(shapes: Shapes) -> SyntheticModel:
    """Each token's own logit is 100, and those of all others are below 70."""
    rows = np.random.default_rng(0).standard_normal((shapes.vocab(_VOCAB), shapes.hidden), "f")
    embedding = rounded(10 * rows / np.linalg.norm(rows, axis=1, keepdims=True), "bfloat16")
    return SyntheticModel((language_model(shapes, embedding),), shapes)


def _chosen(driver: WorkerDriver, rows: list[Row]) -> list[int]:
    drawn = [int(result.token_ids[row]) for result, row in sample_rows(driver, rows)]
    vocab = driver.model.spec.vocab_size
    require(all(0 <= token < vocab for token in drawn), f"token ids below {vocab:,}", drawn)
    return drawn


def _tolerance(driver: WorkerDriver) -> float:
    return _SPREAD * TOLERANCE[driver.config.dtype]


def _ranks(driver: WorkerDriver, logits: Array, token: int) -> tuple[int, int]:
    """The best and the worst that rounding allows."""
    above = logits - logits[token]
    return 1 + int((above > _tolerance(driver)).sum()), int((above >= -_tolerance(driver)).sum())


def _are_logprobs(driver: WorkerDriver, logits: Array, ids: Array, found: Array) -> None:
    wanted = log_softmax(logits)[ids]
    holds = np.allclose(found, wanted, 0, _tolerance(driver))
    require(holds, f"the logprobs {wanted[:5]} for the tokens {ids[:5]}", found[:5])


def _carries(driver: WorkerDriver, token: int) -> None:
    driver.free_blocks()
    seq, sampling = Seq([_IDS[0]] * 2, driver.new_seq(2).blocks), sampling_of([{}])
    driver.submit([Chunk(seq, 1)], sampling_of([{"forced_id": token}]))
    batch = replace(batch_of([Chunk(seq, 1)], driver.config), carried_rows=np.zeros(1, np.int32))
    (chosen,) = driver.result(driver.submit([Chunk(seq, 1)], sampling, batch), sampling).token_ids
    require(chosen == token, f"token {token:,} again, carried from the step before", f"{chosen:,}")
