"""The result of a run, for people, as JSON and as JUnit XML."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from xml.etree import ElementTree

from engine_conformance._results import LEFT_OUT_BY_FAIL_FAST, LEFT_OUT_BY_ONLY, Finding

# A plugin's output is quoted in findings. These characters would drive a terminal, or break XML.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    id: str
    findings: tuple[Finding, ...] = ()
    skipped: str | None = None
    waiver: str | None = None

    @property
    def status(self) -> str:
        if self.findings:
            return "waived" if self.waiver else "failed"
        return "skipped" if self.skipped else "passed"


@dataclass(frozen=True, kw_only=True)
class Tier:
    name: str
    checks: tuple[CheckResult, ...] = ()
    unavailable: str | None = None
    required: bool = True

    @property
    def status(self) -> str:
        if self.unavailable is not None:
            return "not run"
        return "failed" if any(check.status == "failed" for check in self.checks) else "passed"

    @property
    def acceptable(self) -> bool:
        return self.status == "passed" or (self.status == "not run" and not self.required)


@dataclass(frozen=True, kw_only=True)
class ModelReport:
    name: str
    real_weights: bool
    notes: tuple[str, ...]
    """What ran, what was cut, and the errors that were measured."""


@dataclass(frozen=True, kw_only=True)
class Report:
    target: str
    tiers: tuple[Tier, ...]
    partial: bool = False
    """The call chose some checks, so a pass says nothing of the others."""
    model: ModelReport | None = None

    @property
    def passed(self) -> bool:
        ran = any(tier.status == "passed" for tier in self.tiers)
        return ran and all(tier.acceptable for tier in self.tiers)


def as_text(report: Report) -> str:
    lines = []
    for tier in report.tiers:
        for check in tier.checks:
            lines += [f"{_describe(finding, check.waiver)}\n" for finding in check.findings]
    for tier in report.tiers:
        counts = Counter(_left_out(check) or check.status for check in tier.checks)
        detail = tier.unavailable or ", ".join(f"{n} {status}" for status, n in counts.items())
        lines.append(f"{tier.name}: {tier.status} ({detail})")
        skipped = (c for c in tier.checks if c.status == "skipped" and not _left_out(c))
        lines += [f"  skipped {check.id}: {check.skipped}" for check in skipped]
    if report.model:
        lines += [f"model {report.model.name}:", *(f"  {note}" for note in report.model.notes)]
    lines.append(f"{report.target}: {_verdict(report)}")
    return printable("\n".join(lines))


def _left_out(check: CheckResult) -> str | None:
    """These are counted, and not listed."""
    return check.skipped if check.skipped in (LEFT_OUT_BY_ONLY, LEFT_OUT_BY_FAIL_FAST) else None


def _verdict(report: Report) -> str:
    if not report.passed:
        return "FAILED"
    ran = ", ".join(tier.name for tier in report.tiers if tier.status == "passed")
    if not report.partial:
        return f"PASSED ({ran})"
    count = sum(check.status == "passed" for tier in report.tiers for check in tier.checks)
    return f"PARTIAL ({count} passed in {ran}; --only left out the rest)"


def as_json(report: Report) -> str:
    """Its keys are public, so they are written out and do not follow the fields above."""
    tiers = [
        {
            "name": tier.name,
            "status": tier.status,
            "reason": tier.unavailable,
            "checks": list(map(_check_as_json, tier.checks)),
        }
        for tier in report.tiers
    ]
    verdict = {"target": report.target, "passed": report.passed, "partial": report.partial}
    model = report.model and {
        "name": report.model.name,
        "real_weights": report.model.real_weights,
        "notes": report.model.notes,
    }
    return json.dumps({**verdict, "model": model, "tiers": tiers}, indent=2)


def _check_as_json(check: CheckResult) -> dict[str, object]:
    findings = [
        {"expected": f.expected, "found": f.found, "fix": f.fix, "file": f.file, "line": f.line}
        for f in check.findings
    ]
    reason = check.waiver or check.skipped
    return {"id": check.id, "status": check.status, "reason": reason, "findings": findings}


def as_junit(report: Report) -> bytes:
    root = ElementTree.Element("testsuites", name=printable(report.target))
    for tier in report.tiers:
        suite = ElementTree.SubElement(root, "testsuite", name=tier.name)
        if tier.unavailable is not None:
            _add_case(suite, tier.name, "error" if tier.required else "skipped", tier.unavailable)
        for check in tier.checks:
            text = "\n\n".join(_describe(finding, check.waiver) for finding in check.findings)
            kind = {"passed": None, "failed": "failure"}.get(check.status, "skipped")
            # A waiver of one finding gives its check a second result.
            has_twin = check.waiver and sum(c.id == check.id for c in tier.checks) > 1
            name = f"{check.id} (waived: {printable(check.waiver or '')})" if has_twin else check.id
            _add_case(suite, name, kind, text or check.skipped or "")
        suite.set("tests", str(len(suite)))
        for total, kind in ("failures", "failure"), ("errors", "error"), ("skipped", "skipped"):
            suite.set(total, str(len(suite.findall(f"*/{kind}"))))
        if report.model and any(".model." in check.id for check in tier.checks):
            text = "\n".join([f"model {report.model.name}", *report.model.notes])
            ElementTree.SubElement(suite, "system-out").text = printable(text)
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document


def _add_case(suite: ElementTree.Element, name: str, kind: str | None, text: str) -> None:
    case = ElementTree.SubElement(suite, "testcase", classname=suite.attrib["name"], name=name)
    if kind:
        text = printable(text)
        ElementTree.SubElement(case, kind, message=text.partition("\n")[0]).text = text


def _describe(finding: Finding, waiver: str | None) -> str:
    place = ":".join(str(part) for part in (finding.file, finding.line) if part)
    rows = {"expected": finding.expected, "found": finding.found}
    rows |= {"waived": waiver} if waiver else {"fix": finding.fix}
    lines = [f"{'WAIVED' if waiver else 'FAILED'} {finding.check} {place}".rstrip()]
    lines += [
        f"  {key + ':':<10}{text}".replace("\n", "\n" + " " * 12) for key, text in rows.items()
    ]
    return "\n".join(lines)


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
