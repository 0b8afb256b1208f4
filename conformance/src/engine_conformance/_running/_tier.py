"""Runs the checks in child processes, and goes on in a new one when a plugin takes one down."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from engine_conformance._child import run_child
from engine_conformance._results import (
    LEFT_OUT_BY_FAIL_FAST,
    Finding,
    Installed,
    Outcome,
    TierUnavailable,
    UsageError,
)
from engine_conformance._running._cases._ops import SHARED_MODEL_CHECKS
from engine_conformance._running._checks import CHECKS
from engine_conformance._running._checks._real_model import MODEL_CHECKS, MODEL_FILE

# Seconds for one check. A real device may compile for minutes.
_TIME_LIMITS = {"simulated": 600.0, "device": 1800.0}
_MODEL_TIME_LIMIT = 3600.0
_MIN_START_LIMIT = 60.0


def run_tier(
    installed: Installed,
    tier: Literal["simulated", "device"],
    options: Mapping[str, str],
    *,
    only: Collection[str] = CHECKS.keys(),
    time_limit: float | None = None,
    stop_at: Callable[[Outcome], bool] | None = None,
    model_file: Path | None = None,
    on_note: Callable[[str], None] = print,
) -> list[Outcome]:
    """An outcome for each check. Raises `TierUnavailable` if the platform cannot run this tier.

    No check runs after one with findings for which `stop_at` holds. `only` may name the
    checks of the model in `model_file`, which give their measurements to `on_note`.
    """
    catalog = CHECKS | MODEL_CHECKS
    left = [check for check in catalog.values() if check.id in only]
    of_model = any(id in MODEL_CHECKS for id in only)
    time_limit = time_limit or (_MODEL_TIME_LIMIT if of_model else _TIME_LIMITS[tier])
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if model_file:
            Path(folder, MODEL_FILE).symlink_to(model_file)
        own = {"ENGINE_CACHE_DIR": str(Path(folder, "cache")), "HF_HUB_OFFLINE": "1"}
        installed = replace(installed, env={**installed.env, **own})
        job: dict[str, Any] = {
            "platform": installed.platform,
            "simulate": tier == "simulated",
            "options": dict(options),
            "folder": folder,
            "start_limit": max(_MIN_START_LIMIT, time_limit),
            "time_limit": time_limit,
            "isolate_cases": False,
            "fail_fast": stop_at is not None,
        }
        while left:
            _, alike = next(groupby(left, key=lambda check: check.whole_engine))
            ran, died, loaded = _run(installed, job | {"checks": [c.id for c in alike]}, on_note)
            if died and ran[-1].check in SHARED_MODEL_CHECKS and not job["isolate_cases"]:
                # Any case of the model that these checks share may be at fault. Try each alone.
                job["isolate_cases"] = True
                ran.pop()
            outcomes += ran
            left = left[len(ran) :]
            if ran and ran[-1].findings and (catalog[ran[-1].check].blocking or not loaded):
                outcomes[-1] = replace(outcomes[-1], blocking=True)
                reason = f"it cannot run until {tier}.{ran[-1].check} passes"
                outcomes += [Outcome(check=check.id, skipped=reason) for check in left]
                break
            if stop_at and ran and stop_at(_reported(ran[-1], tier, installed.site)):
                outcomes += [Outcome(check=c.id, skipped=LEFT_OUT_BY_FAIL_FAST) for c in left]
                break
    return [_reported(outcome, tier, installed.site) for outcome in outcomes]


def _run(
    installed: Installed, job: dict[str, Any], on_note: Callable[[str], None]
) -> tuple[list[Outcome], bool, bool]:
    """The outcomes of one process, whether it died, and whether it had loaded the platform."""
    ids, limit = job["checks"], job["start_limit"] + job["time_limit"] * len(job["checks"])
    module = f"{__package__}._runner"
    child = run_child(installed, module, [json.dumps(job)], check=ids[0], timeout=limit)
    outcomes, started, so_far = [], None, list[str]()
    for message in child.messages:
        for error in (TierUnavailable, UsageError):
            if error.__name__ in message:
                raise error(message[error.__name__])
        if "started" in message:
            started, so_far = message, []
        elif "note" in message:
            on_note(message["note"])
        elif "so far" in message:  # What a check knows before it does what may end the process.
            so_far = [message["so far"]]
        else:
            fields = message["outcome"]
            findings = tuple(Finding(**finding) for finding in fields["findings"])
            outcomes.append(Outcome(**fields | {"findings": findings}))
    if child.failure:
        finding = _explained(child.failure, started, job)
        finding = replace(finding, found="\n".join([*so_far, finding.found]))
        as_it_closed = outcomes and outcomes[-1].check == finding.check
        earlier = outcomes.pop().findings if as_it_closed else ()
        outcomes.append(Outcome(check=finding.check, findings=(*earlier, finding)))
    return outcomes, child.failure is not None, started is not None


def _explained(failure: Finding, started: dict[str, Any] | None, job: dict[str, Any]) -> Finding:
    """The end of a process, as a finding of the check that ran and at the line that it was on."""
    if started is None:
        return failure
    stacks = Path(job["folder"], "stacks").read_text("utf-8", "replace")
    own = (
        (file, int(line))
        for file, line in re.findall(r'File "(.+)", line (\d+)', stacks)
        if any(Path(file).is_relative_to(root) for root in started["roots"])
    )
    file, line = next(own, started["location"])
    found = failure.found
    if stacks.startswith("Timeout"):
        found = f"the check was still running after {job['time_limit']:g} s"
    found = "\n".join([found, *stacks.splitlines()[1:12]])
    return replace(failure, check=started["started"], found=found, file=file, line=line)


def _reported(outcome: Outcome, tier: str, site: Path | None) -> Outcome:
    """With the tier in its id, and files as the wheel names them."""

    def named(file: str | None) -> str | None:
        inside = site and file and Path(file).is_relative_to(site)
        return os.path.relpath(str(file), site) if inside else file

    id = f"{tier}.{outcome.check}"
    findings = tuple(replace(f, check=id, file=named(f.file)) for f in outcome.findings)
    return replace(outcome, check=id, findings=findings)
