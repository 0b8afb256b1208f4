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
from engine_conformance._results import Finding, Outcome, TierUnavailable, WrongCall
from engine_conformance._running._bench import Bench
from engine_conformance._running._catalog import CHECKS, Check
from engine_conformance._running._model_catalog import MODEL_CHECKS
from engine_conformance._running._subject import Subject
from engine_conformance._running._verdicts import Failed, Place, Skipped


def run_check(bench: Bench, check: Check) -> Outcome:
    try:
        check.run(bench)
    except Skipped as reason:
        return Outcome(check=check.id, skipped=str(reason))
    except WrongCall:
        raise
    except Failed as failure:
        expected, found, place = failure.expected, failure.found, failure.place
    except Exception as error:
        if isinstance(error, Unsupported) and check.refusable and not bench.stepping:
            return Outcome(check=check.id, skipped=f"the platform refuses it: {error}")
        frames = reversed(traceback.extract_tb(error.__traceback__))
        place = bench.subject.first_own(Place(frame.filename, frame.lineno) for frame in frames)
        expected = check.description
        found = "".join(traceback.format_exception(error, limit=-3))[-3000:].strip()
        # The worker may be in any state.
        with suppress(Exception):
            bench.close()
    else:
        return Outcome(check=check.id)
    file, line = place or bench.place(check.blamed)
    finding = Finding(
        check=check.id, expected=expected, found=found, fix=check.fix, file=file, line=line
    )
    return Outcome(check=check.id, findings=(finding,))


def find_subject(name: str, simulate: bool, options: Mapping[str, str]) -> Subject:
    host, platform = this_host(), load_installed(name)
    # Selection would report an error in the plugin as it does a missing device.
    if not simulate:
        platform.probe(host)
    elif isinstance(platform, SupportsSimulation):
        platform.probe_simulation(host)
    else:
        raise TierUnavailable(f"{name} has no simulation (SupportsSimulation)")
    probe, options = select(name, simulate, options)
    return Subject(name=name, platform=platform, probe=probe, simulate=simulate, options=options)


def become_first_rank(bench: Bench) -> None:
    """Sets the rank's environment, and notes core's state before any worker has run."""
    subject = bench.subject
    # `platform.capabilities` reports an error in this.
    with suppress(Exception):
        for environment in subject.capabilities(**subject.limits()).environments[:1]:
            os.environ.update(environment)
    bench.snapshot.take()


def main(job: dict[str, Any]) -> None:
    folder, checks = Path(job["folder"]), [(CHECKS | MODEL_CHECKS)[id] for id in job["checks"]]
    stacks = (folder / "stacks").open("w")
    faulthandler.enable(stacks)
    faulthandler.dump_traceback_later(job["start_limit"], exit=True, file=stacks)
    try:
        subject = find_subject(job["platform"], job["simulate"], job["options"])
    except (TierUnavailable, WrongCall) as error:
        send({type(error).__name__: str(error)})
        return
    bench = Bench(subject, folder, careful=job["careful"], time_limit=job["time_limit"])
    if not checks[0].whole_engine:
        become_first_rank(bench)
    for check in checks:
        send({"started": check.id, "place": bench.place(check.blamed), "roots": subject.roots})
        faulthandler.dump_traceback_later(job["time_limit"], exit=True, file=stacks)
        try:
            outcome = run_check(bench, check)
        except WrongCall as error:
            send({"WrongCall": str(error)})
            break
        send({"outcome": asdict(outcome)})
        # The parent knows the waivers. If one excuses this, it goes on in a new process.
        if outcome.findings and (check.gate or job["fail_fast"]):
            break
    # `worker.close` reports an error in this.
    with suppress(Exception):
        bench.close()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
