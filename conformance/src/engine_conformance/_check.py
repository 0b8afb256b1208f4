"""Runs the tiers on a target, and applies its waivers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from engine_conformance._building import BuildFailed
from engine_conformance._declarations import TIERS as TIERS
from engine_conformance._declarations import Waiver, read_declarations
from engine_conformance._report import Check, Report, Tier
from engine_conformance._results import Finding, Outcome, TierUnavailable, WrongCall
from engine_conformance._targets import Target, open_target
from engine_conformance.static.tier import check_any_wheel, check_plugin

DEFAULT_TIMEOUT = 120.0


def check(
    text: str,
    *,
    tiers: Sequence[str] = (),
    options: Mapping[str, str] | None = None,
    isolated: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> Report:
    """With no `tiers`, all that can run do, and the others do not count against the plugin."""
    if unknown := set(tiers) - set(TIERS):
        raise WrongCall(f"There is no tier {min(unknown)!r}. Use one of: {', '.join(TIERS)}.")
    wanted = [name for name in TIERS if name in (tiers or TIERS)]
    if isolated and "static" not in wanted:
        raise WrongCall("--isolated belongs to the static tier. Add --tier static.")
    results = []
    try:
        with open_target(text) as target:
            declarations = read_declarations(target.wheel)
            for name in wanted:
                try:
                    if name == "static":
                        outcomes = check_plugin(
                            target, declarations, options or {}, isolated=isolated, timeout=timeout
                        )
                    else:
                        outcomes = _run(
                            target, "device" if name == "device" else "simulated", options or {}
                        )
                except TierUnavailable as reason:
                    results.append(Tier(name=name, unavailable=str(reason), required=bool(tiers)))
                else:
                    waivers = [w for w in declarations.waivers if w.id.startswith(f"{name}.")]
                    results.append(Tier(name=name, checks=_judged(name, outcomes, waivers)))
            return _report(target, results)
    except BuildFailed as error:
        return _unbuilt(text, error)


def check_wheel(text: str) -> Report:
    """The checks that need no contract and run nothing of the wheel."""
    if not Path(text).exists():
        raise WrongCall(f"{text} does not exist. Name a .whl file, or a folder to build one from.")
    try:
        with open_target(text) as target:
            checks = _judged("static", check_any_wheel(target), [])
            return _report(target, [Tier(name="static", checks=checks)])
    except BuildFailed as error:
        return _unbuilt(text, error)


def _run(
    target: Target, tier: Literal["simulated", "device"], options: Mapping[str, str]
) -> list[Outcome]:
    from engine_conformance.running import run_tier

    if not target.platforms:
        raise TierUnavailable("the wheel registers no platform")
    return [
        outcome
        for platform in target.platforms
        for outcome in run_tier(target.installed(platform), tier, options)
    ]


def _report(target: Target, tiers: Iterable[Tier]) -> Report:
    distribution = target.wheel.distribution
    return Report(target=f"{distribution.name} {distribution.version}", tiers=tuple(tiers))


def _unbuilt(text: str, error: BuildFailed) -> Report:
    failed = Check(id=error.finding.check, findings=(error.finding,))
    return Report(target=text, tiers=(Tier(name="static", checks=(failed,)),))


def _judged(tier: str, outcomes: Iterable[Outcome], waivers: Iterable[Waiver]) -> tuple[Check, ...]:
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
            checks[waiver.id] = replace(waived, waiver=waiver.reason)
        elif not (waived and waived.skipped):
            stale.append(
                Finding(
                    check=f"{tier}.waiver",
                    expected="each waiver excuses a finding",
                    found=f"{waiver.id} {'passes' if waived else 'is not a check of this plugin'}",
                    fix="Delete the waiver.",
                    file=waiver.file,
                    line=waiver.line,
                )
            )
    unneeded = [Check(id=f"{tier}.waiver", findings=tuple(stale))] if stale else []
    return (*checks.values(), *unneeded)
