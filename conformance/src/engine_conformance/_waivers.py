"""From a tier's outcomes to its checks, with the plugin's waivers applied."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from engine_conformance._declarations import Waiver
from engine_conformance._report import Check
from engine_conformance._results import Finding, Outcome


def judged(tier: str, outcomes: Iterable[Outcome], waivers: Iterable[Waiver]) -> tuple[Check, ...]:
    """One result for each id. A waiver with nothing to excuse is itself a finding."""
    grouped = defaultdict(list)
    for outcome in outcomes:
        grouped[outcome.check].append(outcome)
    checks = {
        id: Check(
            id=id,
            findings=tuple(dict.fromkeys(finding for o in group for finding in o.findings)),
            skipped="; ".join(dict.fromkeys(o.skipped for o in group if o.skipped)) or None,
        )
        for id, group in grouped.items()
    }
    stale = []
    for waiver in waivers:
        waived = checks.get(waiver.id)
        if waived and waived.findings:
            if not any(outcome.blocking for outcome in grouped[waiver.id]):
                checks[waiver.id] = replace(waived, waiver=waiver.reason)
                continue
            found = f"{waiver.id} kept other checks from running, which no waiver excuses"
        elif waived and waived.skipped:
            continue
        else:
            found = f"{waiver.id} {'passes' if waived else 'is not a check of this plugin'}"
        stale.append(
            Finding(
                check=f"{tier}.waiver",
                expected="each waiver excuses a finding",
                found=found,
                fix="Delete the waiver.",
                file=waiver.file,
                line=waiver.line,
            )
        )
    unneeded = [Check(id=f"{tier}.waiver", findings=tuple(stale))] if stale else []
    return (*checks.values(), *unneeded)
