"""A waiver that names one finding."""

import pytest

from engine_conformance._check import check
from engine_conformance._declarations import Waiver, read_declarations
from engine_conformance._report import as_text
from engine_conformance._results import Finding, Outcome
from engine_conformance._waivers import apply_waivers
from engine_conformance._wheel import unpack

ID = "static.dotted-name"


def absent(name, line=1, blocking=False):
    found = f"the wheel has no {name}"
    finding = Finding(check=ID, expected="a name", found=found, fix="Correct it.", line=line)
    return Outcome(check=ID, findings=(finding,), blocking=blocking)


def verdicts(outcomes, *quotes):
    waivers = [Waiver(id=ID, reason="A label.", file="f", line=1, finding=q) for q in quotes]
    checks = apply_waivers("static", outcomes, waivers)
    return [(each.status, [finding.found for finding in each.findings]) for each in checks]


def test_the_other_findings_of_its_check_still_fail(acme_wheel):
    names = "parts.py", None, "A = 'acme.Label'\nB = 'acme.LabelMaker'"
    waiver = f"[[waiver]]\nid = '{ID}'\nfinding = 'acme.Label'\nreason = 'It is a label.'"
    report = check(acme_wheel(names, ("conformance.toml", None, waiver)), tiers=["static"])
    text = as_text(report)
    assert not report.passed
    assert f"WAIVED {ID} acme/parts.py:60" in text and f"FAILED {ID} acme/parts.py:61" in text


def test_it_excuses_the_same_finding_in_each_place_and_no_longer_name():
    outcomes = [absent("acme.a.b"), absent("acme.a"), absent("acme.a", line=2)]
    assert verdicts(outcomes, "acme.a") == [
        ("waived", ["the wheel has no acme.a"] * 2),
        ("failed", ["the wheel has no acme.a.b"]),
    ]
    assert [status for status, _ in verdicts(outcomes, "acme.a", "no  acme.a.b")] == ["waived"]


@pytest.mark.parametrize(
    ("outcomes", "fault"),
    [
        ([Outcome(check=ID)], "passes"),
        ([absent("acme.b")], "no finding of static.dotted-name has the words 'acme.a'"),
        ([absent("acme.a or x"), absent("acme.a or y")], "is in 2 different findings"),
        ([absent("acme.a", blocking=True)], "which no waiver excuses"),
    ],
)
def test_one_that_is_stale_vague_or_blocking_fails_and_excuses_nothing(outcomes, fault):
    (own, _), (status, (found,)) = verdicts(outcomes, "acme.a")
    assert own != "waived" and status == "failed" and fault in found


@pytest.mark.parametrize("line", ["finding = ''", "finding = ['acme.a']", "findings = 'acme.a'"])
def test_a_malformed_one_does_not_become_a_waiver_of_the_whole_check(acme_wheel, tmp_path, line):
    waiver = "conformance.toml", None, f"[[waiver]]\nid = '{ID}'\nreason = 'A label.'\n{line}"
    declarations = read_declarations(unpack(acme_wheel(waiver), tmp_path / "site"))
    assert (len(declarations.findings), declarations.waivers) == (1, [])
