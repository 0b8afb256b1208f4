"""Runs the tiers on a target."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from packaging.version import Version

from engine_conformance._building import BuildFailed
from engine_conformance._choosing import chosen_checks, tier_of
from engine_conformance._declarations import TIERS, Declarations, read_declarations
from engine_conformance._report import Check, Report, Tier
from engine_conformance._results import (
    LEFT_OUT_BY_FAIL_FAST,
    LEFT_OUT_BY_ONLY,
    Outcome,
    TierUnavailable,
    WrongCall,
)
from engine_conformance._static._tier import CHECKS as STATIC_CHECKS
from engine_conformance._static._tier import check_any_wheel, check_plugin
from engine_conformance._targets import Target, open_target
from engine_conformance._waivers import judged

DEFAULT_TIMEOUT = 120.0
_BUILD, _RESOLVE = "static.build", "static.resolve"


def check(
    text: str,
    *,
    tiers: Sequence[str] = (),
    options: Mapping[str, str] | None = None,
    isolated: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    only: Sequence[str] = (),
    fail_fast: bool = False,
    time_limit: float | None = None,
) -> Report:
    """With no `tiers`, all that can run do, and the others do not count against the plugin."""
    chosen = choose(tiers, only, isolated)
    _require_matching_core()
    required = {*tiers, *map(tier_of, only)}
    try:
        with open_target(text) as target:
            run = _Run(
                target=target,
                declarations=read_declarations(target.wheel),
                options=options or {},
                chosen=chosen if only else None,
                isolated=isolated,
                timeout=timeout,
                fail_fast=fail_fast,
                time_limit=time_limit,
            )
            results: list[Tier] = []
            for name in TIERS:
                if name not in map(tier_of, chosen):
                    continue
                try:
                    if fail_fast and any(tier.status == "failed" for tier in results):
                        raise TierUnavailable(LEFT_OUT_BY_FAIL_FAST)
                    results.append(Tier(name=name, checks=run.checks(name)))
                except TierUnavailable as why:
                    results.append(Tier(name=name, unavailable=str(why), required=name in required))
            return replace(_report(target, results), partial=bool(only))
    except BuildFailed as error:
        return _unbuilt(text, error)


def choose(tiers: Sequence[str], only: Sequence[str], isolated: bool = False) -> set[str]:
    """The ids of the checks that a call asks for."""
    from engine_conformance._running import CHECKS

    if unknown := set(tiers) - set(TIERS):
        raise WrongCall(f"There is no tier {min(unknown)!r}. Use one of: {', '.join(TIERS)}.")
    ids = [*STATIC_CHECKS, _BUILD, _RESOLVE]
    ids += [f"{tier}.{id}" for tier in ("simulated", "device") for id in CHECKS]
    chosen = chosen_checks(only, ids, tiers or TIERS)
    if isolated and _RESOLVE not in chosen:
        missing = f"--only {_RESOLVE}" if "static" in (tiers or TIERS) else "--tier static"
        raise WrongCall(f"--isolated belongs to the static tier's {_RESOLVE}. Add {missing}.")
    if not isolated and {_RESOLVE, "resolve"} & set(only):
        raise WrongCall(f"{_RESOLVE} runs only with --isolated. Add that.")
    return chosen if isolated else chosen - {_RESOLVE}


def check_wheel(text: str) -> Report:
    """The checks that need no contract and run nothing of the wheel."""
    if not Path(text).exists():
        raise WrongCall(f"{text} does not exist. Name a .whl file, or a folder to build one from.")
    try:
        with open_target(text) as target:
            checks = judged("static", check_any_wheel(target), [])
            return _report(target, [Tier(name="static", checks=checks)])
    except BuildFailed as error:
        return _unbuilt(text, error)


@dataclass(frozen=True, kw_only=True)
class _Run:
    """One call's settings, which all of its tiers share."""

    target: Target
    declarations: Declarations
    options: Mapping[str, str]
    chosen: set[str] | None
    """None for all."""
    isolated: bool
    timeout: float
    fail_fast: bool
    time_limit: float | None

    def checks(self, tier: str) -> tuple[Check, ...]:
        if tier == "static":
            outcomes = self._static()
        else:
            outcomes = self._running("device" if tier == "device" else "simulated")
        waivers = [w for w in self.declarations.waivers if tier_of(w.id) == tier]
        return judged(tier, outcomes, waivers)

    def _is_chosen(self, id: str) -> bool:
        return self.chosen is None or id in self.chosen

    def _is_failure(self, outcome: Outcome) -> bool:
        waivers = [w for w in self.declarations.waivers if w.id == outcome.check]
        return judged(tier_of(outcome.check), [outcome], waivers)[0].status == "failed"

    def _static(self) -> list[Outcome]:
        """Its checks share their work, so all run. What keeps others from running always shows."""
        outcomes = check_plugin(
            self.target,
            self.declarations,
            self.options,
            isolated=self.isolated,
            timeout=self.timeout,
        )
        shown = {o.check for o in outcomes if o.blocking or self._is_chosen(o.check)}
        return [
            o if o.check in shown else Outcome(check=o.check, skipped=LEFT_OUT_BY_ONLY)
            for o in outcomes
        ]

    def _running(self, tier: Literal["simulated", "device"]) -> list[Outcome]:
        from engine_conformance._running import CHECKS, run_tier

        only = [id for id in CHECKS if self._is_chosen(f"{tier}.{id}")]
        outcomes: list[Outcome] = []
        reasons = []
        for platform in self.target.platforms:
            if self.fail_fast and any(map(self._is_failure, outcomes)):
                break
            try:
                outcomes += run_tier(
                    self.target.installed(platform),
                    tier,
                    self.options,
                    only=only,
                    time_limit=self.time_limit,
                    stop_at=self._is_failure if self.fail_fast else None,
                )
            except TierUnavailable as reason:
                reasons.append(str(reason))
        if not outcomes:
            raise TierUnavailable("\n".join(reasons) or "the wheel registers no platform")
        # A platform that cannot run here must not hide the findings of another in the same wheel.
        outcomes += [Outcome(check=f"{tier}.platform.capabilities", skipped=r) for r in reasons]
        left_out = (id for id in CHECKS if id not in only)
        return outcomes + [
            Outcome(check=f"{tier}.{id}", skipped=LEFT_OUT_BY_ONLY) for id in left_out
        ]


def _require_matching_core() -> None:
    """pip only warns when core moves on alone, and the kit's errors would pass for the plugin's."""
    kit, core = version("engine-conformance"), version("core")
    if Version(kit).public != Version(core).public:
        raise WrongCall(
            f"This kit is for core {kit}, and core {core} is installed. "
            "Install both from the same release of engine."
        )


def _report(target: Target, tiers: Iterable[Tier]) -> Report:
    distribution = target.wheel.distribution
    return Report(target=f"{distribution.name} {distribution.version}", tiers=tuple(tiers))


def _unbuilt(text: str, error: BuildFailed) -> Report:
    failed = Check(id=error.finding.check, findings=(error.finding,))
    return Report(target=text, tiers=(Tier(name="static", checks=(failed,)),))
