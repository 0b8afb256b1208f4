"""The parts of benchmarks/mutation that its figure rests on."""

import importlib
import os
import sys
from pathlib import Path

import pytest

SOURCE = '''\
def norm(x: "A" | None, eps):
    """A docstring."""
    scale = x.float() ** 2
    if eps < 1:
        scale += eps
    return scale
'''


@pytest.fixture
def load(monkeypatch):
    folder = Path(__file__).parents[2] / "benchmarks/mutation"
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module
    for path in folder.glob("[!_]*.py"):
        sys.modules.pop(path.stem, None)


def test_each_site_gives_mutants_that_differ_in_one_line(load):
    mutants = list(load("mutants").mutants("norm.py", SOURCE))
    changed = [set(m.source.splitlines()) - set(SOURCE.splitlines()) for m in mutants]
    lines = [line.strip() for each in changed for line in each if not line.startswith("def")]
    assert len(lines) == len(mutants) == len({mutant.id for mutant in mutants})
    assert sorted(lines) == [
        *("if eps < 0:", "if eps < 2:", "if eps <= 1:", "if eps >= 1:", "pass", "scale -= eps"),
        *("scale = x ** 2", "scale = x.bfloat16() ** 2", "scale = x.float() * 2"),
        *("scale = x.float() ** 1", "scale = x.float() ** 3", "scale = x.half() ** 2"),
    ]
    moved = load("mutants").mutants("norm.py", f"import torch\n{SOURCE}")
    assert [mutant.id for mutant in moved] == [mutant.id for mutant in mutants]


def test_only_a_near_tie_excuses_another_token(load):
    model = load("real_model")

    def gap(*tokens):
        expected = [model.Token(1, {1: -0.7, 2: -0.71}), model.Token(3, {3: -0.1})]
        return model.largest_gap([expected], [[model.Token(*token) for token in tokens]])

    assert gap((1, {1: -0.7, 2: -0.71}), (3, {3: -0.1})) == 0
    assert gap((2, {1: -0.71, 2: -0.7}), (9, {9: -5})) == pytest.approx(0.01)
    assert gap((1, {1: -0.7, 2: -0.71}), (9, {9: -0.1})) == float("inf")
    assert gap((2, {1: -0.7, 2: -0.71}), (3, {3: -0.1})) == float("inf")
    assert gap((1, {1: float("nan")}), (3, {3: -0.1})) == float("inf")
    assert gap((1, {1: -0.7, 2: -0.71})) == float("inf")


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("ending", "cause"),
    [(lambda: os._exit(0), "status 0"), (lambda: all(iter(lambda: 1, 0)), "over the limit")],
)
def test_an_exit_or_a_hang_is_not_taken_for_the_end(load, ending, cause):
    def steps():
        yield "first"
        ending()

    forking = load("forking")
    results = forking.forked(steps, seconds=0.2)
    assert next(results) == "first"
    with pytest.raises(forking.Died, match=cause):
        next(results)
