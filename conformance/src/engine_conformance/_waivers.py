"""From a tier's outcomes to its checks, with the plugin's waivers applied."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from engine_conformance._declarations import Waiver
from engine_conformance._report import CheckResult
from engine_conformance._results import Finding, Outcome


def apply_waivers(
    tier: str, outcomes: Iterable[Outcome], waivers: Iterable[Waiver]
) -> tuple[CheckResult, ...]:
    """One result for each id, or one for each verdict where its findings have several.

    A waiver with nothing to excuse is itself a finding.
    """
    grouped: dict[str, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        grouped[outcome.check].append(outcome)
    reasons: dict[Finding, str] = {}
    faults = []
    for waiver in waivers:
        group = grouped.get(waiver.id, [])
        excused = [finding for finding in _findings(group) if _excuses(waiver, finding)]
        if fault := _fault(waiver, group, excused):
            found, fix = fault
            faults.append(
                Finding(
                    check=f"{tier}.waiver",
                    expected="each waiver excuses a finding",
                    found=found,
                    fix=fix,
                    file=waiver.file,
                    line=waiver.line,
                )
            )
        else:
            reasons |= dict.fromkeys(excused, waiver.reason)
    checks = [check for id, group in grouped.items() for check in _checks(id, group, reasons)]
    return (
        *checks,
        *([CheckResult(id=f"{tier}.waiver", findings=tuple(faults))] if faults else []),
    )


def _findings(group: Iterable[Outcome]) -> list[Finding]:
    return list(dict.fromkeys(finding for outcome in group for finding in outcome.findings))


def _excuses(waiver: Waiver, finding: Finding) -> bool:
    """Only whole words and names match, so `acme.ops` does not excuse `acme.ops.rope`."""
    if waiver.finding is None:
        return True
    words = r"\s+".join(map(re.escape, waiver.finding.split()))
    pattern = re.compile(rf"(?<!\w)(?<!\w\.){words}(?!\.?\w)")
    return bool(pattern.search(finding.found) or pattern.search(finding.expected))


def _fault(
    waiver: Waiver, group: Sequence[Outcome], excused: Sequence[Finding]
) -> tuple[str, str] | None:
    """What is wrong with the waiver, and the fix."""
    delete = "Delete the waiver."
    if any(outcome.blocking and set(outcome.findings) & set(excused) for outcome in group):
        return f"{waiver.id} kept other checks from running, which no waiver excuses", delete
    # The same finding in several places counts as one.
    distinct = {(finding.expected, finding.found) for finding in excused}
    if waiver.finding and len(distinct) > 1:
        found = f"{waiver.finding!r} is in {len(distinct)} different findings of {waiver.id}"
        return found, "Quote enough of one finding to tell it from the others."
    if excused or any(outcome.skipped for outcome in group):
        return None
    if _findings(group):
        found = f"no finding of {waiver.id} has the words {waiver.finding!r}"
        return found, "Delete the waiver, or quote from a finding's `found` or `expected`."
    return f"{waiver.id} {'passes' if group else 'is not a check of this plugin'}", delete


def _checks(
    id: str, group: Sequence[Outcome], reasons: dict[Finding, str]
) -> Iterator[CheckResult]:
    skipped = "; ".join(dict.fromkeys(o.skipped for o in group if o.skipped)) or None
    findings = _findings(group)
    verdicts = dict.fromkeys(map(reasons.get, findings)) or {None: None}
    # What still fails comes last, so that a reader who keys checks by id sees the failure.
    for reason in sorted(verdicts, key=lambda reason: reason is None):
        own = tuple(finding for finding in findings if reasons.get(finding) == reason)
        yield CheckResult(id=id, findings=own, skipped=skipped, waiver=reason)
