"""The static tier: what the wheel's files tell, then what loading it in a child process does."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace

from engine_conformance._child import run_child
from engine_conformance._declarations import Declarations
from engine_conformance._results import Finding, Outcome, UsageError
from engine_conformance._static import _boundary, _contents, _isolated, _names, _requirements
from engine_conformance._static._entry_points import invalid_entry_points
from engine_conformance._static._source import Source, parse
from engine_conformance._static._version_tests import naive_version_tests
from engine_conformance._targets import Target
from engine_conformance._wheel import ENTRY_POINT_GROUP

_ANY_WHEEL = ("static.wheel-contents", "static.import", "static.dotted-name")
_FROM_FILES = (
    "static.declarations",
    "static.version-skew",
    "static.dependency",
    "static.reach-into-core",
    "static.entry-point",
)
_FROM_LOADING = (
    "static.missing-member",
    "static.signature",
    "static.return-value",
    "static.monkey-patch",
    "static.side-effect",
    "static.probe",
    "static.factory",
    "static.crash",
)
CHECKS = (*_ANY_WHEEL, *_FROM_FILES, *_FROM_LOADING)
# What is left half done when core refuses the plugin's requirements.
_CUT_SHORT = (
    "static.dependency",
    "static.import",
    "static.version-skew",
    "static.reach-into-core",
    "static.entry-point",
)
_MAX_CRASHES = 3


def check_any_wheel(target: Target) -> list[Outcome]:
    sources, findings = parse(target.wheel)
    return _outcomes(_ANY_WHEEL, [*findings, *_incomplete(target, sources)])


def check_plugin(
    target: Target,
    declarations: Declarations,
    options: Mapping[str, str],
    *,
    isolated: bool,
    timeout: float,
) -> list[Outcome]:
    wheel, system = target.wheel, declarations.system_modules
    sources, findings = parse(wheel)
    findings += [
        *declarations.findings,
        *_incomplete(target, sources),
        *_contents.missing_data(wheel, sources),
        *_contents.start_up_files(wheel),
        *invalid_entry_points(target),
        *_boundary.reaches(wheel, sources),
        *_boundary.patches(wheel, sources),
        *naive_version_tests(sources),
    ]
    refusals = list(_requirements.malformed(wheel))
    if not refusals:
        refusals += _requirements.refused_by_core(wheel)
        findings += _requirements.invalid_ranges(wheel)
        findings += _requirements.low_floors(wheel)
        findings += _requirements.unmet(wheel, system)
        findings += _requirements.undeclared(wheel, sources, system)
    outcomes = _outcomes(CHECKS, findings)
    if refusals:
        outcomes += [Outcome(check=r.check, findings=(r,), blocking=True) for r in refusals]
        outcomes += _skipped(
            "a plugin whose requirements core refuses is not imported", *_CUT_SHORT
        )
    else:
        outcomes += _load(target, declarations, options, timeout)
    if not isolated:
        # Listed only to keep its waiver from counting as unneeded.
        waived = any(waiver.id == _isolated.CHECK for waiver in declarations.waivers)
        return outcomes + [Outcome(check=_isolated.CHECK, skipped="needs --isolated")] * waived
    if refusals:
        return [*outcomes, Outcome(check=_isolated.CHECK, skipped="core refuses the requirements")]
    return outcomes + _outcomes([_isolated.CHECK], _isolated.unresolved(target))


def _incomplete(target: Target, sources: Mapping[str, Source]) -> list[Finding]:
    return [
        *(_contents.left_out(target.wheel, target.source) if target.source else ()),
        *_names.missing_imports(target.wheel, sources),
        *_names.missing_dotted_names(target.wheel, sources),
    ]


def _load(
    target: Target, declarations: Declarations, options: Mapping[str, str], timeout: float
) -> list[Outcome]:
    """Run the child. After a crash, run it again without the step that crashed."""
    wheel = target.wheel
    entries = wheel.distribution.entry_points.select(group=ENTRY_POINT_GROUP)
    crashed: list[str] = []
    outcomes: list[Outcome] = []
    while len(crashed) < _MAX_CRASHES:
        job = {
            "wheel": [str(wheel.root), wheel.files, wheel.info],
            "platforms": sorted(entries.names.intersection(target.platforms)),
            "system": declarations.system_modules,
            "options": dict(options),
            "crashed": crashed,
        }
        path = target.scratch / "static.json"
        path.write_text(json.dumps(job), "utf-8")
        run = run_child(
            target.installed(platform=""),
            f"{__package__}._loading",
            [str(path)],
            check="static.crash",
            timeout=timeout,
        )
        steps = []
        for kind, value in run.messages:
            match kind:
                case "finding":
                    finding = Finding(**value)
                    blocking = finding.check == "static.entry-point"
                    outcomes.append(
                        Outcome(check=finding.check, findings=(finding,), blocking=blocking)
                    )
                case "skipped":
                    outcomes.append(Outcome(**value))
                case "usage error":
                    raise UsageError(value)
                case "begin":
                    steps.append(value)
                case "end":
                    steps.pop()
        if run.failure is None:
            return outcomes
        step = steps[-1] if steps else "the end of the process"
        file = wheel.modules.get(step.removeprefix("the import of "))
        failure = replace(run.failure, found=f"in {step}, {run.failure.found}", file=file)
        outcomes.append(Outcome(check=failure.check, findings=(failure,), blocking=True))
        if not steps:
            break
        crashed.append(step)
    return outcomes + _skipped("the plugin's process did not reach its end")


def _skipped(reason: str, *others: str) -> list[Outcome]:
    return [Outcome(check=check, skipped=reason) for check in (*_FROM_LOADING, *others)]


def _outcomes(checks: Iterable[str], findings: Iterable[Finding]) -> list[Outcome]:
    passed = [Outcome(check=check) for check in checks]
    return passed + [Outcome(check=finding.check, findings=(finding,)) for finding in findings]
