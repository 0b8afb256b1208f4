"""Checks with a vocabulary as large as Gemma's, and with logits as far from 0 as GPT-2's."""

from dataclasses import replace
from functools import cache

import numpy as np

from engine.contract import Feature
from engine_conformance._running._batches import Chunk, Text, batch_of, sampling_of
from engine_conformance._running._bench import Bench
from engine_conformance._running._judging import TOLERANCE
from engine_conformance._running._reference import Array, log_softmax, rounded
from engine_conformance._running._rig import Rig
from engine_conformance._running._rows import Row, adjusted, random_seeds, sample_rows
from engine_conformance._running._synthetic import TOKENS, Synthetic, language_model
from engine_conformance._running._verdicts import require
from engine_conformance._shapes import Shapes

_VOCAB = 262_208
_IDS = (3, 259, 2_051, 32_771, 65_539, 131_075, _VOCAB - 1)
_DRAWS = 14
_SPREAD = 25
"""About twice the deviation of the logits. Their errors grow with it."""


def token_ids(bench: Bench) -> None:
    rig = bench.rig(_tied_model(bench.shapes))
    for token, chosen in zip(_IDS, _chosen(rig, [{"token": id} for id in _IDS]), strict=True):
        require(
            chosen == token,
            f"token {token:,} after token {token:,}, in a model that repeats its input",
            f"token {chosen:,}",
        )
    logits, first = rig.model.expected(_IDS[:1])[0], {"token": _IDS[0]}
    for result, row in sample_rows(rig, [first | {"forced_id": id} for id in _IDS], top=20):
        assert result.logprobs is not None and result.ranks is not None
        assert result.top_ids is not None and result.top_logprobs is not None
        _are_logprobs(rig, logits, result.token_ids[row : row + 1], result.logprobs[row : row + 1])
        _are_logprobs(rig, logits, result.top_ids[row], result.top_logprobs[row])
        _are_logprobs(rig, logits, np.argsort(-logits)[:20], result.top_logprobs[row])
        token = result.token_ids[row]
        least, most = _ranks(rig, logits, token)
        rank = result.ranks[row]
        require(least <= rank <= most, f"a rank from {least:,} to {most:,} for {token:,}", rank)
    last, high = _IDS[-1], _IDS[-3]
    cases = {
        "forced_ids": (first | {"forced_id": high}, high),
        "a bias": (first | adjusted(bias={high: 300, 7: 1}), high),
        "a mask": (first | adjusted(allowed=[last]), last),
        "a penalty": ({"token": high} | adjusted([high], 100, {last: 40}, [high, last]), last),
    }
    chosen_ids = _chosen(rig, [row for row, _ in cases.values()])
    for (name, (_, wanted)), chosen in zip(cases.items(), chosen_ids, strict=True):
        require(chosen == wanted, f"token {wanted:,} with {name}", f"token {chosen:,}")
    if Feature.OVERLAP in rig.config.capabilities.features:
        _carries(rig, high)


def large_samples(bench: Bench) -> None:
    """So hot that all tokens that a filter keeps are about as likely."""
    rig = bench.rig(_tied_model(bench.shapes))
    logits = rig.model.expected(_IDS[:1])[0]
    hot: Row = {"token": _IDS[0], "temperature": 1000}
    shares = np.exp(log_softmax(np.sort(logits.astype(np.float64))[::-1] / 1000))
    cases: list[tuple[Row, int]] = [
        ({"top_k": 300}, 300),
        ({"top_k": 70_000}, 70_000),
        ({"top_p": 0.6}, int(np.searchsorted(shares.cumsum(), 0.601))),
        ({}, len(logits)),
    ]
    for fields, kept in cases:
        drawn = _chosen(rig, [hot | fields | {"seed": seed} for seed in random_seeds(_DRAWS)])
        least, most = np.array([_ranks(rig, logits, token) for token in drawn]).T
        require(
            least.max() <= kept and most.max() > kept / 3 and max(drawn) > len(logits) / 3,
            f"with {fields or 'no filter'}, draws from all over the {kept:,} likeliest tokens",
            f"the tokens {drawn}, of ranks {least.tolist()}",
        )
    # Noise with few bits is infinite for some token of so many.
    usual = [{"token": _IDS[1], "temperature": 1, "seed": seed} for seed in random_seeds(4)]
    drawn = _chosen(rig, usual)
    require(set(drawn) == {_IDS[1]}, f"token {_IDS[1]}, beside which all others vanish", drawn)


def extreme_logits(bench: Bench) -> None:
    size = max(bench.shapes.width(TOKENS), bench.shapes.vocab(TOKENS))
    table = np.zeros((TOKENS, size))
    # Whole numbers up to 256, which every dtype holds.
    table[2], table[3] = -250, 200
    table[2:4, [40, 9, 21]] += 44, 43, 42
    rig = bench.rig(bench.model(language_model(bench.shapes, table, np.eye(size))))
    for token in 2, 3:
        row: Row = {"token": token, "temperature": 1, "top_p": 0.8}
        rows = [row | {"seed": seed} for seed in random_seeds(64)]
        results, near = sample_rows(rig, rows, top=3), f"of logits near {table[token, 0]:g}"
        drawn = sorted({int(result.token_ids[index]) for result, index in results})
        require(drawn == [9, 40], f"draws of just [9, 40] in the nucleus {near}", drawn)
        found, wanted = results[0][0].top_logprobs, log_softmax(table[token])[[40, 9, 21]]
        assert found is not None
        require(np.allclose(found, wanted, 0, 0.02), f"the logprobs {wanted} {near}", found[0])


@cache
def _tied_model(shapes: Shapes) -> Synthetic:
    """Each token's own logit is 100, and those of all others are below 70."""
    rows = np.random.default_rng(0).standard_normal((shapes.vocab(_VOCAB), shapes.hidden), "f")
    embedding = rounded(10 * rows / np.linalg.norm(rows, axis=1, keepdims=True), "bfloat16")
    return Synthetic((language_model(shapes, embedding),), shapes)


def _chosen(rig: Rig, rows: list[Row]) -> list[int]:
    drawn = [int(result.token_ids[row]) for result, row in sample_rows(rig, rows)]
    vocab = rig.model.spec.vocab_size
    require(all(0 <= token < vocab for token in drawn), f"token ids below {vocab:,}", drawn)
    return drawn


def _tolerance(rig: Rig) -> float:
    return _SPREAD * TOLERANCE[rig.config.dtype]


def _ranks(rig: Rig, logits: Array, token: int) -> tuple[int, int]:
    """The best and the worst that rounding allows."""
    above = logits - logits[token]
    return 1 + int((above > _tolerance(rig)).sum()), int((above >= -_tolerance(rig)).sum())


def _are_logprobs(rig: Rig, logits: Array, ids: Array, found: Array) -> None:
    wanted = log_softmax(logits)[ids]
    holds = np.allclose(found, wanted, 0, _tolerance(rig))
    require(holds, f"the logprobs {wanted[:5]} for the tokens {ids[:5]}", found[:5])


def _carries(rig: Rig, token: int) -> None:
    rig.free_blocks()
    text, sampling = Text([_IDS[0]] * 2, rig.text(2).blocks), sampling_of([{}])
    rig.submit([Chunk(text, 1)], sampling_of([{"forced_id": token}]))
    batch = replace(batch_of([Chunk(text, 1)], rig.config), carried_rows=np.zeros(1, np.int32))
    (chosen,) = rig.result(rig.submit([Chunk(text, 1)], sampling, batch), sampling).token_ids
    require(chosen == token, f"token {token:,} again, carried from the step before", f"{chosen:,}")
