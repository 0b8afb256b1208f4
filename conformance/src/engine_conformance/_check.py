"""Runs the tiers on a target."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from packaging.version import Version

from engine_conformance._building import BuildFailed
from engine_conformance._declarations import TIERS, read_declarations
from engine_conformance._report import Check, Report, Tier
from engine_conformance._results import Outcome, TierUnavailable, WrongCall
from engine_conformance._static._tier import check_any_wheel, check_plugin
from engine_conformance._targets import Target, open_target
from engine_conformance._waivers import judged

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
    _require_matching_core()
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
                    results.append(Tier(name=name, checks=judged(name, outcomes, waivers)))
            return _report(target, results)
    except BuildFailed as error:
        return _unbuilt(text, error)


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


def _run(
    target: Target, tier: Literal["simulated", "device"], options: Mapping[str, str]
) -> list[Outcome]:
    from engine_conformance._running import run_tier

    outcomes, reasons = [], []
    for platform in target.platforms:
        try:
            outcomes += run_tier(target.installed(platform), tier, options)
        except TierUnavailable as reason:
            reasons.append(str(reason))
    if not outcomes:
        raise TierUnavailable("\n".join(reasons) or "the wheel registers no platform")
    # A platform that cannot run here must not hide the findings of another in the same wheel.
    return outcomes + [Outcome(check=f"{tier}.platform.capabilities", skipped=r) for r in reasons]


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
