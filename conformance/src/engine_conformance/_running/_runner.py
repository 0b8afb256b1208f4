"""The child process in which checks run. It tells its parent of each as it starts and ends."""

import faulthandler
import json
import os
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from engine.contract import SupportsSimulation, Unsupported
from engine_conformance._child import send
from engine_conformance._core import load_installed, select, this_host
from engine_conformance._results import Finding, Outcome, TierUnavailable, UsageError
from engine_conformance._running._assertions import Failed, Location, Skipped
from engine_conformance._running._checks import CHECKS
from engine_conformance._running._checks._real_model import MODEL_CHECKS
from engine_conformance._running._checks._registry import Check
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._running._fixtures._platform import PlatformUnderTest


def run_check(harness: Harness, check: Check) -> Outcome:
    try:
        check.run(harness)
    except Skipped as reason:
        return Outcome(check=check.id, skipped=str(reason))
    except UsageError:
        raise
    except Failed as failure:
        expected, found, location = failure.expected, failure.found, failure.location
    except Exception as error:
        if isinstance(error, Unsupported) and check.refusable and not harness.stepping:
            return Outcome(check=check.id, skipped=f"the platform refuses it: {error}")
        frames = reversed(traceback.extract_tb(error.__traceback__))
        location = harness.under_test.first_own(
            Location(frame.filename, frame.lineno) for frame in frames
        )
        expected = check.description
        found = "".join(traceback.format_exception(error, limit=-3))[-3000:].strip()
        # The worker may be in any state.
        with suppress(Exception):
            harness.close()
    else:
        return Outcome(check=check.id)
    file, line = location or harness.locate(check.suspect)
    finding = Finding(
        check=check.id, expected=expected, found=found, fix=check.fix, file=file, line=line
    )
    return Outcome(check=check.id, findings=(finding,))


def find_platform(name: str, simulate: bool, options: Mapping[str, str]) -> PlatformUnderTest:
    host, platform = this_host(), load_installed(name)
    # Selection would report an error in the plugin as it does a missing device.
    if not simulate:
        platform.probe(host)
    elif isinstance(platform, SupportsSimulation):
        platform.probe_simulation(host)
    else:
        raise TierUnavailable(f"{name} has no simulation (SupportsSimulation)")
    selection, options = select(name, simulate, options)
    return PlatformUnderTest(
        name=name,
        platform=platform,
        probe=selection.probe,
        simulate=simulate,
        options=options,
        known_features=selection.known_features,
    )


def set_up_first_rank(harness: Harness) -> None:
    """Sets the rank's environment, and notes core's state before any worker has run."""
    under_test = harness.under_test
    # `platform.capabilities` reports an error in this.
    with suppress(Exception):
        for environment in under_test.capabilities(**under_test.limits()).environments[:1]:
            os.environ.update(environment)
    harness.watch_core()


def main(job: dict[str, Any]) -> None:
    folder, checks = Path(job["folder"]), [(CHECKS | MODEL_CHECKS)[id] for id in job["checks"]]
    stacks = (folder / "stacks").open("w")
    faulthandler.enable(stacks)
    faulthandler.dump_traceback_later(job["start_limit"], exit=True, file=stacks)
    try:
        under_test = find_platform(job["platform"], job["simulate"], job["options"])
    except (TierUnavailable, UsageError) as error:
        send({type(error).__name__: str(error)})
        return
    harness = Harness(
        under_test, folder, isolate_cases=job["isolate_cases"], time_limit=job["time_limit"]
    )
    if not checks[0].whole_engine:
        set_up_first_rank(harness)
    for check in checks:
        send(
            {
                "started": check.id,
                "location": harness.locate(check.suspect),
                "roots": under_test.roots,
            }
        )
        faulthandler.dump_traceback_later(job["time_limit"], exit=True, file=stacks)
        try:
            outcome = run_check(harness, check)
        except UsageError as error:
            send({"UsageError": str(error)})
            break
        send({"outcome": asdict(outcome)})
        # The parent knows the waivers. If one excuses this, it goes on in a new process.
        if outcome.findings and (check.blocking or job["fail_fast"]):
            break
    # `worker.close` reports an error in this.
    with suppress(Exception):
        harness.close()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
