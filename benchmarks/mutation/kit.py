"""The kit's first finding on a mutant. Its checks run in a fork, which saves seconds of imports."""

from collections.abc import Collection, Iterator
from contextlib import closing
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import mkdtemp

from forking import Died, forked
from mutants import Mutant
from plugin import Plugin, enter

from engine_conformance._check import DEFAULT_TIMEOUT
from engine_conformance._declarations import read_declarations
from engine_conformance._results import Finding, Outcome
from engine_conformance._running import CHECKS
from engine_conformance._running._checks._registry import Check
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._running._runner import find_platform, run_check, set_up_first_rank
from engine_conformance._static._tier import check_plugin
from engine_conformance._targets import Target

_SECONDS_PER_CHECK = 120
_STATIC = "static"


def first_finding(plugin: Plugin, mutant: Mutant) -> tuple[str, str] | None:
    """The check and what it found. A check counts only if the unmutated plugin passes it."""
    finding = _first_finding(plugin, mutant, [*CHECKS, _STATIC])
    if finding and not (passed := plugin.folder / f"passes {finding[0]}").exists():
        if alarm := _first_finding(plugin, None, [finding[0]]):
            raise SystemExit(f"The unmutated {plugin.name} fails {alarm[0]}: {alarm[1]}")
        passed.touch()
    return finding


def _first_finding(
    plugin: Plugin, mutant: Mutant | None, ids: Collection[str]
) -> tuple[str, str] | None:
    chosen = [check for check in CHECKS.values() if check.id in ids]
    with plugin.installed(mutant) as target:
        # As in the kit, the checks of the whole engine have a process of their own.
        for _, group in groupby(chosen, key=lambda check: check.whole_engine):
            checks = list(group)
            steps = partial(_outcomes, plugin, target, checks)
            with closing(forked(steps, _SECONDS_PER_CHECK)) as outcomes:
                for check in checks:
                    try:
                        findings = next(outcomes).findings
                    except Died as error:
                        return check.id, str(error)
                    if findings:
                        return check.id, findings[0].found
        # Last, since it starts a fresh Python and seldom sees a mutant that the others miss.
        for finding in _static_findings(target) if _STATIC in ids else ():
            return _STATIC, f"{finding.check}: {finding.found}"
    return None


def _outcomes(plugin: Plugin, target: Target, checks: list[Check]) -> Iterator[Outcome]:
    enter(target)
    under_test = find_platform(plugin.name, plugin.simulate, {})
    harness = Harness(under_test, Path(mkdtemp(dir=target.scratch)))
    if not checks[0].whole_engine:
        set_up_first_rank(harness)
    for check in checks:
        yield run_check(harness, check)


def _static_findings(target: Target) -> list[Finding]:
    declarations = read_declarations(target.wheel)
    outcomes = check_plugin(target, declarations, {}, isolated=False, timeout=DEFAULT_TIMEOUT)
    return [finding for outcome in outcomes for finding in outcome.findings]
