"""Checks that each field of `Sampling` has its effect, on logits that are laid out for it.

A correct sampler fails one of them by chance less than once in a million runs.
"""

from collections import Counter
from functools import cache
from itertools import combinations

import numpy as np

from engine.contract import StepResult
from engine_conformance._running._assertions import Failed, Skipped, require
from engine_conformance._running._cases._synthetic import (
    INPUT_VOCAB,
    NAN_TOKEN,
    Case,
    Compute,
    Loader,
    SyntheticModel,
)
from engine_conformance._running._checks._registry import CheckList, Register
from engine_conformance._running._fixtures._batches import Chunk, sampling_of
from engine_conformance._running._fixtures._comparison import TOLERANCE
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._running._fixtures._sampling import Row, adjusted, random_seeds, sample_rows
from engine_conformance._running._reference import log_softmax, probabilities
from engine_conformance._shapes import Shapes

# After `_FLAT` the likeliest tokens are these. Two are the sign bits of a mask's words.
_RANKED = (63, 5, 31, 40, 17, 32, 9, 50)
_FLAT, _PEAKED, _NEGATIVE = 2, 3, 4
_LOGITS = np.zeros((INPUT_VOCAB, 65), np.float32)
_LOGITS[_FLAT, _RANKED] = 16 - np.arange(8) / 8
_LOGITS[_PEAKED, _RANKED] = [32] + [30] * 7
_LOGITS[_NEGATIVE] = -8
_LOGITS[_NEGATIVE, _RANKED[:2]] = -1, -1.5
_DRAWS = 64


checks = CheckList()


def _field(name: str, description: str) -> Register:
    fix = "Honour this field of `Sampling` for each row, or use `engine.sdk.Sampler`."
    return checks.add(f"sampling.{name}", description, suspect="sampler.sample", fix=fix)


@_field("greedy", "temperature 0 takes the largest logit")
def greedy(harness: Harness) -> None:
    _expect(harness, {"temperature 0": ({"seed": 7}, _RANKED[0]), "and again": ({}, _RANKED[0])})


@_field("temperature", "draws follow each row's temperature")
def temperature(harness: Harness) -> None:
    settings = (0.5, 4.0)
    rows = [{"token": _PEAKED, "temperature": value} for value in settings]
    for value, drawn in zip(settings, _draw(harness, rows), strict=True):
        share = float(
            np.exp(log_softmax(_model(harness.shapes).expected([_PEAKED])[0] / value))[_RANKED[0]]
        )
        spread = 5.5 * (_DRAWS * share * (1 - share)) ** 0.5 + 1
        require(
            abs(drawn[_RANKED[0]] - _DRAWS * share) <= spread,
            f"at temperature {value}, the likeliest token about {_DRAWS * share:.0f} times "
            f"in {_DRAWS}",
            f"{drawn[_RANKED[0]]} times",
        )


@_field("top-k", "just the k likeliest tokens are drawn")
def top_k(harness: Harness) -> None:
    _keeps(harness, ({"top_k": 3}, 3), ({"top_k": 2}, 2))


@_field("top-p", "just the nucleus is drawn, after top-k")
def top_p(harness: Harness) -> None:
    # The shares add up to 0.19, 0.35, 0.49; among the top 4, to 0.30, 0.56.
    _keeps(harness, ({"top_p": 0.42}, 3), ({"top_p": 0.42, "top_k": 4}, 2))


@_field("min-p", "just the tokens above min-p are drawn, after temperature")
def min_p(harness: Harness) -> None:
    # Each token has 0.88 of the share of the one before, and 0.78 at half the temperature.
    _keeps(harness, ({"min_p": 0.73}, 3), ({"min_p": 0.73, "temperature": 0.5}, 2))


@_field("seeds", "a draw depends on its seed, and not on its row or step")
def seeds(harness: Harness) -> None:
    rows = [{"temperature": 1, "seed": seed} for seed in random_seeds(24)]
    first = _chosen(harness, rows)
    require(len(set(first)) > 2, "other seeds draw other tokens", first)
    again = _chosen(harness, [{}, *reversed(rows)])[:0:-1]
    require(again == first, f"the same seeds draw {first} in any row and step", again)


@_field("forced-ids", "a forced token is chosen")
def forced(harness: Harness) -> None:
    _expect(
        harness,
        {
            "forced_ids 0": ({"forced_id": 0}, 0),
            "forced_ids -1": ({}, _RANKED[0]),
            "forced_ids 7 at temperature 1": ({"forced_id": 7, "temperature": 1}, 7),
        },
    )


@_field("logprobs", "logprobs and ranks are those of the raw logits")
def logprobs(harness: Harness) -> None:
    expected = log_softmax(_model(harness.shapes).expected([_FLAT])[0])
    rows: list[Row] = [
        {"forced_id": _RANKED[4]},
        {"temperature": 0.3, "top_k": 4, "seed": 1},
        adjusted(bias={_RANKED[2]: 3}),
    ]
    for top in (0, 3):
        for result, row in _sample(harness, rows, top):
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


@_field("repetition-penalty", "on both signs, before bias")
def repetition_penalty(harness: Harness) -> None:
    first, second = _RANKED[:2]
    no_zeros = dict.fromkeys([0, *range(65, _vocab(harness))], -np.inf)
    _expect(
        harness,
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


@_field("bias", "a bias is added, also minus infinity")
def bias(harness: Harness) -> None:
    _expect(
        harness,
        {
            "a bias of 1": (adjusted(bias={_RANKED[3]: 1}), _RANKED[3]),
            "no bias": ({}, _RANKED[0]),
            "a bias too small to matter": (adjusted(bias={_RANKED[3]: 0.25}), _RANKED[0]),
            "a bias of -inf": (adjusted(bias={_RANKED[0]: -np.inf}), _RANKED[1]),
            "a bias of 100 at temperature 1": (adjusted(bias={7: 100}) | {"temperature": 1}, 7),
        },
    )


@_field("masks", "only allowed tokens are chosen")
def masks(harness: Harness) -> None:
    last = _vocab(harness) - 1
    _expect(
        harness,
        {
            "a mask of 31 and 32": (adjusted(allowed=[31, 32]), 31),
            "no mask": ({}, _RANKED[0]),
            "a mask of the last token": (adjusted(allowed=[last]), last),
            "a mask, then top-k": (adjusted(allowed=[7]) | {"temperature": 1, "top_k": 2}, 7),
            "a mask against a bias": (adjusted(bias={7: 100}, allowed=[32]), 32),
        },
    )


@_field("boundaries", "the least and the largest value of each field")
def boundaries(harness: Harness) -> None:
    best, random = _RANKED[0], {"temperature": 1, "seed": 2**64 - 1}
    _expect(
        harness,
        {
            "temperature 1e-5": ({"temperature": 1e-5}, best),
            "top_k 1": (random | {"top_k": 1}, best),
            "top_p 1e-9": (random | {"top_p": 1e-9}, best),
            "min_p 1": (random | {"min_p": 1}, best),
            "the largest top_k": (random | {"top_k": _vocab(harness) - 1, "min_p": 1}, best),
            "temperature 1e6": (adjusted(allowed=[7]) | {"temperature": 1e6}, 7),
            "a penalty of 1e-6": (adjusted([_RANKED[2]], 1e-6) | random, _RANKED[2]),
            "a penalty of 1e6": (adjusted([best], 1e6), _RANKED[1]),
        },
    )


@checks.add(
    "sampling.nan",
    "`StepResult.finite` tells logits that are NaN, whose token is still in the vocabulary",
    suspect="sampler.sample",
    fix="Fill in `StepResult.finite` as it is described, or leave it None.",
)
def nan(harness: Harness) -> None:
    driver = harness.start(harness.plain_model())
    finite_seq, nan_seq = driver.new_seq(1), driver.new_seq(1)
    nan_seq.tokens[0] = NAN_TOKEN
    for row in {}, {"temperature": 1, "top_p": 0.9}:
        for seq in nan_seq, finite_seq:
            seq.done, sampling = 0, sampling_of([row])
            driver.forward([Chunk(seq, 1)])
            try:
                result = driver.result(driver.sample(sampling), sampling)
            except Failed:
                raise
            except Exception as error:
                if seq is finite_seq:
                    raise
                harness.close()
                raise Skipped(
                    f"the sampler raises on NaN, which stops the engine: {error}"
                ) from None
            if result.finite is None:
                raise Skipped("the worker does not fill in `StepResult.finite`")
            what = "finite logits" if seq is finite_seq else "logits that are NaN"
            require(
                result.finite[0] == (seq is finite_seq), f"`finite` tells {what}", result.finite
            )
            (token,), vocab = result.token_ids, driver.model.spec.vocab_size
            require(0 <= token < vocab, f"a token below {vocab} for {what}", token)


def check_field_pairs(harness: Harness) -> None:
    """For `pairs.sampling`. Each field changes which tokens can be drawn, also after another."""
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
    cases, logits = {}, _model(harness.shapes).expected([_FLAT])[0]
    for (first, a), (second, b) in combinations(fields.items(), 2):
        row: Row = {"temperature": 1} | a | b
        changes = {
            key: row.pop(key) for key in ("repeated", "penalty", "bias", "allowed") & row.keys()
        }
        cases[f"{first} and {second}"] = row | (adjusted(**changes) if changes else {})
    # Every other pair also asks for logprobs.
    for names, top in (list(cases)[::2], None), (list(cases)[1::2], 2):
        for name, drawn in zip(names, _draw(harness, [cases[n] for n in names], top), strict=True):
            shares = probabilities(logits, sampling_of([cases[name]], vocab=len(logits)))
            needed, likely = (np.flatnonzero(shares > least).tolist() for least in (0.3, 1e-4))
            strays = [token for token in drawn.elements() if token not in likely]
            require(
                set(needed) <= drawn.keys() and len(strays) <= 2 and shares[strays].all(),
                f"with {name}, draws of {needed}, and of none but {likely}",
                sorted(drawn),
            )


@cache
def _model(shapes: Shapes) -> SyntheticModel:
    width = shapes.width(64)

    def build(load: Loader) -> Compute:
        ops, table = load.ops, load.constant(np.pad(_LOGITS[:, 1:], [(0, 0), (0, width - 64)]))
        return lambda ids, positions, attend: ops.take_rows(table, ids)

    return SyntheticModel((Case("logits", width, build),), shapes)


def _vocab(harness: Harness) -> int:
    return _model(harness.shapes).spec.vocab_size


def _expect(harness: Harness, cases: dict[str, tuple[Row, int]]) -> None:
    chosen = _chosen(harness, [row for row, _ in cases.values()])
    for (name, (_, wanted)), token in zip(cases.items(), chosen, strict=True):
        require(token == wanted, f"token {wanted} with {name}", f"token {token}")


def _keeps(harness: Harness, *cases: tuple[Row, int]) -> None:
    counts = _draw(harness, [{"temperature": 1} | row for row, _ in cases])
    for (row, kept), drawn in zip(cases, counts, strict=True):
        wanted = sorted(_RANKED[:kept])
        require(sorted(drawn) == wanted, f"with {row}, draws of just {wanted}", sorted(drawn))


def _draw(harness: Harness, rows: list[Row], top: int | None = None) -> list[Counter[int]]:
    """Many draws for each row. They take turns, so that a step has settings that differ."""
    repeated = zip(rows * _DRAWS, random_seeds(len(rows) * _DRAWS), strict=True)
    chosen = _chosen(harness, [row | {"seed": seed} for row, seed in repeated], top)
    return [Counter(chosen[i :: len(rows)]) for i in range(len(rows))]


def _chosen(harness: Harness, rows: list[Row], top: int | None = None) -> list[int]:
    return [int(result.token_ids[row]) for result, row in _sample(harness, rows, top)]


def _sample(
    harness: Harness, rows: list[Row], top: int | None = None
) -> list[tuple[StepResult, int]]:
    return sample_rows(
        harness.start(_model(harness.shapes)), [{"token": _FLAT} | r for r in rows], top
    )
