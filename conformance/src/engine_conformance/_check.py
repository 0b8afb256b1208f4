"""Runs the tiers on a target."""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version

from engine_conformance._building import BuildFailed
from engine_conformance._declarations import read_declarations
from engine_conformance._report import CheckResult, ModelReport, Report, Tier
from engine_conformance._results import UsageError
from engine_conformance._run import Run
from engine_conformance._selection import select_checks
from engine_conformance._static._tier import check_any_wheel
from engine_conformance._targets import Target, open_target
from engine_conformance._waivers import apply_waivers

DEFAULT_TIMEOUT = 120.0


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
    model: str | None = None,
    real_weights: bool = False,
) -> Report:
    """With no `tiers`, all that can run do, and the others do not count against the plugin."""
    if real_weights and model is None:
        raise UsageError("--real-weights are those of a model. Add --model NAME.")
    selection = select_checks(tiers, only, isolated, model is not None)
    require_matching_core()
    try:
        with open_target(text) as target:
            model_file, summary = None, ""
            if model is not None:
                model_file, summary = _prepared(model, real_weights, target.scratch / "model")
            run = Run(
                target=target,
                declarations=read_declarations(target.wheel),
                options=options or {},
                selection=selection,
                isolated=isolated,
                timeout=timeout,
                fail_fast=fail_fast,
                time_limit=time_limit,
                model_file=model_file,
            )
            report = replace(_report(target, run.tiers()), partial=bool(selection.left_out))
    except BuildFailed as error:
        return _unbuilt(text, error)
    if model is None:
        return report
    notes = summary, *run.model_notes
    return replace(report, model=ModelReport(name=model, real_weights=real_weights, notes=notes))


def check_wheel(text: str) -> Report:
    """The checks that need no contract and run nothing of the wheel."""
    if not Path(text).exists():
        raise UsageError(f"{text} does not exist. Name a .whl file, or a folder to build one from.")
    try:
        with open_target(text) as target:
            checks = apply_waivers("static", check_any_wheel(target), [])
            return _report(target, [Tier(name="static", checks=checks)])
    except BuildFailed as error:
        return _unbuilt(text, error)


def _prepared(name: str, real_weights: bool, folder: Path) -> tuple[Path, str]:
    """A file for the child processes, and what it holds in words."""
    from engine_conformance._real_model._preparing import prepare  # It loads torch.

    folder.mkdir()
    model, file = prepare(name, real_weights, folder), folder / "model.pickle"
    file.write_bytes(pickle.dumps(model))
    return file, model.summary


def require_matching_core() -> None:
    """pip only warns when core moves on alone, and the kit's errors would pass for the plugin's."""
    kit, core = version("engine-conformance"), version("core")
    if Version(kit).public != Version(core).public:
        raise UsageError(
            f"This kit is for core {kit}, and core {core} is installed. "
            "Install both from the same release of engine."
        )


def _report(target: Target, tiers: Iterable[Tier]) -> Report:
    distribution = target.wheel.distribution
    return Report(target=f"{distribution.name} {distribution.version}", tiers=tuple(tiers))


def _unbuilt(text: str, error: BuildFailed) -> Report:
    failed = CheckResult(id=error.finding.check, findings=(error.finding,))
    return Report(target=text, tiers=(Tier(name="static", checks=(failed,)),))
