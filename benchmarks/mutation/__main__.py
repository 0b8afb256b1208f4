"""The share of mechanical mutants that the conformance kit catches: `python benchmarks/mutation`.

Mutants are drawn at random from all those on lines that a real model's run uses. Each runs that
model, and the kit runs on those that change a result. It exits with 1 if under 95% are caught.
"""

import argparse
import hashlib
import importlib
import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, replace
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory

import kit
import real_model
import report
from mutants import Mutant
from plugin import Plugin
from report import Result

_TARGET = 0.95
_PRELOADED = ("torch", "torch._dynamo", "transformers", "engine.runtime.start")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/mutation", description=__doc__)
    add, plugins = parser.add_argument, list(real_model.DTYPES)
    add("results", type=Path, help="a JSON-lines file; mutants that are in it are not run again")
    add("--plugin", nargs="+", choices=plugins, default=plugins)
    add("--sample", type=int, default=60, help="mutants for each plugin; a larger one extends it")
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="each takes one core")
    add("--minutes", type=float, default=float("inf"), help="start no mutant after so long")
    add("--survivors", action="store_true", help="run the kit again on those that it missed")
    add("--harmless", action="store_true", help="run the kit also on those that change no result")
    arguments = parser.parse_args()
    if arguments.sample < 1 or not 1 <= arguments.jobs <= len(os.sched_getaffinity(0)):
        parser.error("--sample must be 1 or more, and --jobs from 1 to the number of cores")
    return arguments


def prepare() -> None:
    """Do once what each fork would otherwise do. No thread may be running afterwards."""
    # Without `CI`, a mutant that loses openvino's own guard would send telemetry.
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", CI="true")
    for module in _PRELOADED:
        importlib.import_module(module)


def take_a_core(cores: "multiprocessing.Queue[int]") -> None:
    os.sched_setaffinity(0, {cores.get()})


def draw(plugin: Plugin, seed: int, size: int) -> tuple[list[Mutant], tuple[int, int]]:
    """The sample, and how many mutants are on lines that run and on lines that never do."""
    plugin.copy_in()
    ran, every = real_model.record(plugin), list(plugin.mutants())
    used = [m for m in every if any((m.file, line) in ran for line in m.lines)]
    # Ordered by a hash and not shuffled, so that an edit of the plugin keeps the rest of a sample.
    used.sort(key=lambda mutant: hashlib.sha256(f"{seed} {mutant.id}".encode()).digest())
    return used[:size], (len(used), len(every) - len(used))


def measure(
    plugin: Plugin, mutant: Mutant, result: Result | None, flags: argparse.Namespace, end: float
) -> Result | None:
    """Whatever is still to do for this mutant, unless time is up."""
    if time.monotonic() > end:
        return None
    start = sum(os.times()[:4])
    if result is None:
        effect, seen = real_model.effect(plugin, mutant)
        result = Result(
            plugin=plugin.name,
            id=mutant.id,
            place=f"{mutant.file}:{mutant.line}",
            kind=mutant.kind,
            change=mutant.change,
            effect=effect,
            seen=_last_line(seen),
        )
    if needs_the_kit(result, flags):
        caught_by, found = kit.first_finding(plugin, mutant) or (None, "")
        result = replace(result, checked=True, caught_by=caught_by, found=_last_line(found))
    return replace(result, seconds=round(sum(os.times()[:4]) - start, 1))


def needs_the_kit(result: Result, flags: argparse.Namespace) -> bool:
    is_due = not result.checked or (result.survived and flags.survivors)
    return is_due and (result.changes_result or flags.harmless)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:200]


def main() -> int:
    flags = parse_arguments()
    end = time.monotonic() + 60 * flags.minutes
    flags.results.touch()
    rows = map(json.loads, flags.results.read_text("utf-8").splitlines())
    known = {row["id"]: Result(**row) for row in rows}
    prepare()
    context = multiprocessing.get_context("fork")
    cores = context.SimpleQueue()
    for core in sorted(os.sched_getaffinity(0))[-flags.jobs :]:
        cores.put(core)
    with TemporaryDirectory(prefix="mutation-") as folder:
        plugins = [Plugin(name, Path(folder, name).resolve()) for name in flags.plugin]
        pool = ProcessPoolExecutor(flags.jobs, context, take_a_core, (cores,))
        try:
            draws = [pool.submit(draw, plugin, flags.seed, flags.sample) for plugin in plugins]
            samples, sites = zip(*(each.result() for each in draws), strict=True)
            # Plugins take turns, so that a run that is cut short is still a random sample of each.
            turns = (zip(plugins, turn, strict=True) for turn in zip_longest(*samples))
            sample = [(plugin, mutant) for turn in turns for plugin, mutant in turn if mutant]
            pending = [
                pool.submit(measure, plugin, mutant, known.get(mutant.id), flags, end)
                for plugin, mutant in sample
                if mutant.id not in known or needs_the_kit(known[mutant.id], flags)
            ]
            for result in filter(None, (each.result() for each in as_completed(pending))):
                known[result.id] = result
                with flags.results.open("a", encoding="utf-8") as file:
                    print(json.dumps(asdict(result)), file=file)
                verdict = result.caught_by or ("SURVIVED" if result.survived else "")
                print(f"{result.seconds} s", result.place, result.effect, verdict, file=sys.stderr)
        finally:
            pool.shutdown(cancel_futures=True)
    results = [known[mutant.id] for _, mutant in sample if mutant.id in known]
    print(*report.lines(results, dict(zip(flags.plugin, sites, strict=True))), sep="\n")
    caught = [not result.survived for result in results if result.changes_result]
    return 0 if caught and sum(caught) >= _TARGET * len(caught) else 1


if __name__ == "__main__":
    sys.exit(main())
