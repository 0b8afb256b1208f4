"""Checks that each field of `Sampling` has its effect, on logits that are laid out for it.

A sound sampler fails one of them by chance less than once in a million runs.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from engine.contract import Adjustment, Sampling, StepResult
from engine_conformance._running._batches import Text, sampling_of, steps
from engine_conformance._running._bench import Bench
from engine_conformance._running._judging import TOLERANCE
from engine_conformance._running._reference import log_softmax
from engine_conformance._running._synthetic import TOKENS, Compute, Loader, Part, Synthetic
from engine_conformance._running._verdicts import require

Row = dict[str, Any]
# After `_FLAT` the likeliest tokens are these. Two are the sign bits of a mask's words.
_RANKED = (63, 5, 31, 40, 17, 32, 9, 50)
_FLAT, _PEAKED, _NEGATIVE = 2, 3, 4
_LOGITS = np.zeros((TOKENS, 65), np.float32)
_LOGITS[_FLAT, _RANKED] = 16 - np.arange(8) / 8
_LOGITS[_PEAKED, _RANKED] = [32] + [30] * 7
_LOGITS[_NEGATIVE] = -8
_LOGITS[_NEGATIVE, _RANKED[:2]] = -1, -1.5
_DRAWS = 64


def _logits(load: Loader) -> Compute:
    ops, table = load.ops, load.constant(_LOGITS[:, 1:])
    return lambda ids, positions, attend: ops.take_rows(table, ids)


_MODEL = Synthetic((Part("logits", 64, _logits),))
_VOCABULARY = _MODEL.spec.vocab_size
_ZEROS = np.array([0, *range(65, _VOCABULARY)], np.int32)


def greedy(bench: Bench) -> None:
    _expect(bench, {"temperature 0": ({"seed": 7}, _RANKED[0]), "and again": ({}, _RANKED[0])})


def temperature(bench: Bench) -> None:
    settings = (0.5, 4.0)
    rows = [{"token": _PEAKED, "temperature": value} for value in settings]
    for value, drawn in zip(settings, _draw(bench, rows), strict=True):
        share = float(np.exp(log_softmax(_MODEL.expected([_PEAKED])[0] / value))[_RANKED[0]])
        spread = 5.5 * (_DRAWS * share * (1 - share)) ** 0.5 + 1
        require(
            abs(drawn[_RANKED[0]] - _DRAWS * share) <= spread,
            f"at temperature {value}, the likeliest token about {_DRAWS * share:.0f} times "
            f"in {_DRAWS}",
            f"{drawn[_RANKED[0]]} times",
        )


def top_k(bench: Bench) -> None:
    _keeps(bench, ({"top_k": 3}, 3), ({"top_k": 2}, 2))


def top_p(bench: Bench) -> None:
    # The shares add up to 0.19, 0.35, 0.49; among the top 4, to 0.30, 0.56.
    _keeps(bench, ({"top_p": 0.42}, 3), ({"top_p": 0.42, "top_k": 4}, 2))


def min_p(bench: Bench) -> None:
    # Each token has 0.88 of the share of the one before, and 0.78 at half the temperature.
    _keeps(bench, ({"min_p": 0.73}, 3), ({"min_p": 0.73, "temperature": 0.5}, 2))


def seeds(bench: Bench) -> None:
    rows = [{"temperature": 1, "seed": seed} for seed in _seeds(24)]
    first = _chosen(bench, rows)
    require(len(set(first)) > 2, "other seeds draw other tokens", first)
    again = _chosen(bench, [{}, *reversed(rows)])[:0:-1]
    require(again == first, f"the same seeds draw {first} in any row and step", again)


def forced(bench: Bench) -> None:
    _expect(
        bench,
        {
            "forced_ids 0": ({"forced_id": 0}, 0),
            "forced_ids -1": ({}, _RANKED[0]),
            "forced_ids 7 at temperature 1": ({"forced_id": 7, "temperature": 1}, 7),
        },
    )


def logprobs(bench: Bench) -> None:
    expected = log_softmax(_MODEL.expected([_FLAT])[0])
    rows: list[Row] = [
        {"forced_id": _RANKED[4]},
        {"temperature": 0.3, "top_k": 4, "seed": 1},
        _adjusted(bias={_RANKED[2]: 3}),
    ]
    for top in (0, 3):
        for result, row in _sample(bench, rows, top):
            token = int(result.token_ids[row])
            require(token in _RANKED, f"one of the tokens {_RANKED}", token)
            for name, wanted in (
                ("logprobs", expected[token]),
                ("ranks", _RANKED.index(token) + 1),
                ("top_ids", _RANKED[:top]),
                ("top_logprobs", expected[list(_RANKED[:top])]),
            ):
                found = getattr(result, name)[row]
                require(
                    np.allclose(found, wanted, rtol=0, atol=TOLERANCE["float16"]),
                    f"{name} {wanted}, from the logits before temperature, filters and bias",
                    found,
                )


def repetition_penalty(bench: Bench) -> None:
    first, second = _RANKED[:2]
    no_zeros = dict.fromkeys(_ZEROS.tolist(), -np.inf)
    _expect(
        bench,
        {
            "a penalty of 1.5": (_adjusted([first], 1.5), second),
            "no penalty": ({}, first),
            "a penalty of 0.5": (_adjusted([_RANKED[5]], 0.5), _RANKED[5]),
            "a penalty of 2 on a negative logit": (
                _adjusted([first], 2, no_zeros) | {"token": _NEGATIVE},
                second,
            ),
            "a penalty of 2, and then a bias of 10": (_adjusted([first], 2, {first: 10}), first),
        },
    )


def bias(bench: Bench) -> None:
    _expect(
        bench,
        {
            "a bias of 1": (_adjusted(bias={_RANKED[3]: 1}), _RANKED[3]),
            "no bias": ({}, _RANKED[0]),
            "a bias too small to matter": (_adjusted(bias={_RANKED[3]: 0.25}), _RANKED[0]),
            "a bias of -inf": (_adjusted(bias={_RANKED[0]: -np.inf}), _RANKED[1]),
            "a bias of 100 at temperature 1": (_adjusted(bias={7: 100}) | {"temperature": 1}, 7),
        },
    )


def masks(bench: Bench) -> None:
    last = _VOCABULARY - 1
    _expect(
        bench,
        {
            "a mask of 31 and 32": (_adjusted(allowed=[31, 32]), 31),
            "no mask": ({}, _RANKED[0]),
            "a mask of the last token": (_adjusted(allowed=[last]), last),
            "a mask, then top-k": (_adjusted(allowed=[7]) | {"temperature": 1, "top_k": 2}, 7),
            "a mask against a bias": (_adjusted(bias={7: 100}, allowed=[32]), 32),
        },
    )


def boundaries(bench: Bench) -> None:
    best, random = _RANKED[0], {"temperature": 1, "seed": 2**64 - 1}
    _expect(
        bench,
        {
            "temperature 1e-5": ({"temperature": 1e-5}, best),
            "top_k 1": (random | {"top_k": 1}, best),
            "top_p 1e-9": (random | {"top_p": 1e-9}, best),
            "min_p 1": (random | {"min_p": 1}, best),
            "the largest top_k": (random | {"top_k": _VOCABULARY - 1, "min_p": 1}, best),
            "temperature 1e6": (_adjusted(allowed=[7]) | {"temperature": 1e6}, 7),
            "a penalty of 1e-6": (_adjusted([_RANKED[2]], 1e-6) | random, _RANKED[2]),
            "a penalty of 1e6": (_adjusted([best], 1e6), _RANKED[1]),
        },
    )


def _expect(bench: Bench, cases: dict[str, tuple[Row, int]]) -> None:
    chosen = _chosen(bench, [row for row, _ in cases.values()])
    for (name, (_, wanted)), token in zip(cases.items(), chosen, strict=True):
        require(token == wanted, f"token {wanted} with {name}", f"token {token}")


def _keeps(bench: Bench, *cases: tuple[Row, int]) -> None:
    counts = _draw(bench, [{"temperature": 1} | row for row, _ in cases])
    for (row, kept), drawn in zip(cases, counts, strict=True):
        wanted = sorted(_RANKED[:kept])
        require(sorted(drawn) == wanted, f"with {row}, draws of just {wanted}", sorted(drawn))


def _draw(bench: Bench, rows: list[Row]) -> list[Counter[int]]:
    """Many draws for each row. They take turns, so that a step has settings that differ."""
    repeated = zip(rows * _DRAWS, _seeds(len(rows) * _DRAWS), strict=True)
    chosen = _chosen(bench, [row | {"seed": seed} for row, seed in repeated])
    return [Counter(chosen[i :: len(rows)]) for i in range(len(rows))]


def _chosen(bench: Bench, rows: list[Row]) -> list[int]:
    return [int(result.token_ids[row]) for result, row in _sample(bench, rows)]


def _sample(bench: Bench, rows: list[Row], top: int | None = None) -> list[tuple[StepResult, int]]:
    """Results are read only after all steps, since their arrays must outlast later ones."""
    rig = bench.rig(_MODEL)
    sampled: list[tuple[StepResult, int]] = []
    while left := rows[len(sampled) :][: rig.config.max_model_len]:
        rig.free_blocks()
        text = Text([row.get("token", _FLAT) for row in left], rig.text(len(left)).blocks)
        for chunks in steps(rig.config, {text: len(left)}, every_row=True):
            sampling: Sampling = sampling_of(left[text.done :][: chunks[0].rows], top)
            result = rig.result(rig.submit(chunks, sampling), sampling)
            sampled += [(result, row) for row in range(chunks[0].rows)]
    return sampled


def _seeds(count: int) -> list[int]:
    return list(map(int, np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)))


def _adjusted(
    repeated: Sequence[int] = (),
    penalty: float = 1,
    bias: dict[int, float] | None = None,
    allowed: list[int] | None = None,
) -> Row:
    words = None
    if allowed is not None:
        bits = np.isin(np.arange(-(-_VOCABULARY // 32) * 32), allowed)
        words = np.packbits(bits, bitorder="little").view("<i4")
    adjustment = partial(
        Adjustment,
        repeated_ids=np.array(repeated, np.int32),
        repetition_penalty=penalty,
        bias_ids=np.array(list(bias or {}), np.int32),
        bias=np.array(list((bias or {}).values()), np.float32),
        allowed=words,
    )
    return {"adjustment": adjustment}
