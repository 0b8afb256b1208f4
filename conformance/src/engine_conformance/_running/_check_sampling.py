"""Checks that each field of `Sampling` has its effect, on logits that are laid out for it.

A sound sampler fails one of them by chance less than once in a million runs.
"""

from collections import Counter
from functools import cache
from itertools import combinations

import numpy as np

from engine.contract import StepResult
from engine_conformance._running._batches import Chunk, sampling_of
from engine_conformance._running._bench import Bench
from engine_conformance._running._check_worker import plain_model
from engine_conformance._running._judging import TOLERANCE
from engine_conformance._running._reference import log_softmax, probabilities
from engine_conformance._running._rows import Row, adjusted, random_seeds, sample_rows
from engine_conformance._running._synthetic import (
    POISON,
    TOKENS,
    Compute,
    Loader,
    Part,
    Synthetic,
)
from engine_conformance._running._verdicts import Failed, Skipped, require
from engine_conformance._shapes import Shapes

# After `_FLAT` the likeliest tokens are these. Two are the sign bits of a mask's words.
_RANKED = (63, 5, 31, 40, 17, 32, 9, 50)
_FLAT, _PEAKED, _NEGATIVE = 2, 3, 4
_LOGITS = np.zeros((TOKENS, 65), np.float32)
_LOGITS[_FLAT, _RANKED] = 16 - np.arange(8) / 8
_LOGITS[_PEAKED, _RANKED] = [32] + [30] * 7
_LOGITS[_NEGATIVE] = -8
_LOGITS[_NEGATIVE, _RANKED[:2]] = -1, -1.5
_DRAWS = 64


@cache
def _model(shapes: Shapes) -> Synthetic:
    width = shapes.width(64)

    def build(load: Loader) -> Compute:
        ops, table = load.ops, load.constant(np.pad(_LOGITS[:, 1:], [(0, 0), (0, width - 64)]))
        return lambda ids, positions, attend: ops.take_rows(table, ids)

    return Synthetic((Part("logits", width, build),), shapes)


def _vocab(bench: Bench) -> int:
    return _model(bench.shapes).spec.vocab_size


def greedy(bench: Bench) -> None:
    _expect(bench, {"temperature 0": ({"seed": 7}, _RANKED[0]), "and again": ({}, _RANKED[0])})


def temperature(bench: Bench) -> None:
    settings = (0.5, 4.0)
    rows = [{"token": _PEAKED, "temperature": value} for value in settings]
    for value, drawn in zip(settings, _draw(bench, rows), strict=True):
        share = float(
            np.exp(log_softmax(_model(bench.shapes).expected([_PEAKED])[0] / value))[_RANKED[0]]
        )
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
    rows = [{"temperature": 1, "seed": seed} for seed in random_seeds(24)]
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
    expected = log_softmax(_model(bench.shapes).expected([_FLAT])[0])
    rows: list[Row] = [
        {"forced_id": _RANKED[4]},
        {"temperature": 0.3, "top_k": 4, "seed": 1},
        adjusted(bias={_RANKED[2]: 3}),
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
    no_zeros = dict.fromkeys([0, *range(65, _vocab(bench))], -np.inf)
    _expect(
        bench,
        {
            "a penalty of 1.5": (adjusted([first], 1.5), second),
            "no penalty": ({}, first),
            "a penalty of 0.5": (adjusted([_RANKED[5]], 0.5), _RANKED[5]),
            "a penalty of 2 on a negative logit": (
                adjusted([first], 2, no_zeros) | {"token": _NEGATIVE},
                second,
            ),
            "a penalty of 2, and then a bias of 10": (adjusted([first], 2, {first: 10}), first),
        },
    )


def bias(bench: Bench) -> None:
    _expect(
        bench,
        {
            "a bias of 1": (adjusted(bias={_RANKED[3]: 1}), _RANKED[3]),
            "no bias": ({}, _RANKED[0]),
            "a bias too small to matter": (adjusted(bias={_RANKED[3]: 0.25}), _RANKED[0]),
            "a bias of -inf": (adjusted(bias={_RANKED[0]: -np.inf}), _RANKED[1]),
            "a bias of 100 at temperature 1": (adjusted(bias={7: 100}) | {"temperature": 1}, 7),
        },
    )


def masks(bench: Bench) -> None:
    last = _vocab(bench) - 1
    _expect(
        bench,
        {
            "a mask of 31 and 32": (adjusted(allowed=[31, 32]), 31),
            "no mask": ({}, _RANKED[0]),
            "a mask of the last token": (adjusted(allowed=[last]), last),
            "a mask, then top-k": (adjusted(allowed=[7]) | {"temperature": 1, "top_k": 2}, 7),
            "a mask against a bias": (adjusted(bias={7: 100}, allowed=[32]), 32),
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
            "the largest top_k": (random | {"top_k": _vocab(bench) - 1, "min_p": 1}, best),
            "temperature 1e6": (adjusted(allowed=[7]) | {"temperature": 1e6}, 7),
            "a penalty of 1e-6": (adjusted([_RANKED[2]], 1e-6) | random, _RANKED[2]),
            "a penalty of 1e6": (adjusted([best], 1e6), _RANKED[1]),
        },
    )


def pairs(bench: Bench) -> None:
    """Each field alone changes which tokens can be drawn, also after any other has."""
    fields: dict[str, Row] = {
        "temperature 0": {"temperature": 0},
        "temperature 0.003": {"temperature": 0.003},
        "min_p": {"min_p": 0.73},
        "top_k": {"top_k": 2},
        "top_p": {"top_p": 0.45},
        "forced_ids": {"forced_id": _RANKED[7]},
        "a penalty": {"repeated": [_RANKED[0], _RANKED[2]], "penalty": 4},
        "a bias": {"bias": {_RANKED[6]: 0.8125, _RANKED[1]: -9}},
        "a mask": {"allowed": list(_RANKED[2:])},
    }
    cases, logits = {}, _model(bench.shapes).expected([_FLAT])[0]
    for (first, a), (second, b) in combinations(fields.items(), 2):
        row: Row = {"temperature": 1} | a | b
        changes = {
            key: row.pop(key) for key in ("repeated", "penalty", "bias", "allowed") & row.keys()
        }
        cases[f"{first} and {second}"] = row | (adjusted(**changes) if changes else {})
    # Every other pair also asks for logprobs.
    for names, top in (list(cases)[::2], None), (list(cases)[1::2], 2):
        for name, drawn in zip(names, _draw(bench, [cases[n] for n in names], top), strict=True):
            shares = probabilities(logits, sampling_of([cases[name]], vocab=len(logits)))
            needed, likely = (np.flatnonzero(shares > least).tolist() for least in (0.3, 1e-4))
            strays = [token for token in drawn.elements() if token not in likely]
            require(
                set(needed) <= drawn.keys() and len(strays) <= 2 and shares[strays].all(),
                f"with {name}, draws of {needed}, and of none but {likely}",
                sorted(drawn),
            )


def nan(bench: Bench) -> None:
    rig = bench.rig(plain_model(bench))
    sound, spoiled = rig.text(1), rig.text(1)
    spoiled.tokens[0] = POISON
    for row in {}, {"temperature": 1, "top_p": 0.9}:
        for text in spoiled, sound:
            text.done, sampling = 0, sampling_of([row])
            rig.forward([Chunk(text, 1)])
            try:
                result = rig.result(rig.sample(sampling), sampling)
            except Failed:
                raise
            except Exception as error:
                if text is sound:
                    raise
                bench.close()
                raise Skipped(
                    f"the sampler raises on NaN, which stops the engine: {error}"
                ) from None
            if result.finite is None:
                raise Skipped("the worker does not fill in `StepResult.finite`")
            what = "finite logits" if text is sound else "logits that are NaN"
            require(result.finite[0] == (text is sound), f"`finite` tells {what}", result.finite)
            (token,), vocab = result.token_ids, rig.model.spec.vocab_size
            require(0 <= token < vocab, f"a token below {vocab} for {what}", token)


def _expect(bench: Bench, cases: dict[str, tuple[Row, int]]) -> None:
    chosen = _chosen(bench, [row for row, _ in cases.values()])
    for (name, (_, wanted)), token in zip(cases.items(), chosen, strict=True):
        require(token == wanted, f"token {wanted} with {name}", f"token {token}")


def _keeps(bench: Bench, *cases: tuple[Row, int]) -> None:
    counts = _draw(bench, [{"temperature": 1} | row for row, _ in cases])
    for (row, kept), drawn in zip(cases, counts, strict=True):
        wanted = sorted(_RANKED[:kept])
        require(sorted(drawn) == wanted, f"with {row}, draws of just {wanted}", sorted(drawn))


def _draw(bench: Bench, rows: list[Row], top: int | None = None) -> list[Counter[int]]:
    """Many draws for each row. They take turns, so that a step has settings that differ."""
    repeated = zip(rows * _DRAWS, random_seeds(len(rows) * _DRAWS), strict=True)
    chosen = _chosen(bench, [row | {"seed": seed} for row, seed in repeated], top)
    return [Counter(chosen[i :: len(rows)]) for i in range(len(rows))]


def _chosen(bench: Bench, rows: list[Row], top: int | None = None) -> list[int]:
    return [int(result.token_ids[row]) for result, row in _sample(bench, rows, top)]


def _sample(bench: Bench, rows: list[Row], top: int | None = None) -> list[tuple[StepResult, int]]:
    return sample_rows(bench.rig(_model(bench.shapes)), [{"token": _FLAT} | r for r in rows], top)
