"""Show which platform would run here, and what to fix for each of the others."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from engine._errors import ConfigError
from engine.platforms.host import this_host
from engine.platforms.report import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--platform", metavar="NAME", help="look at this platform alone")
    parser.add_argument(
        "--sysroot",
        metavar="DIR",
        type=Path,
        default=Path("/"),
        help="read the host's files (dev, sys, proc, etc) beneath this folder",
    )


def run(arguments: argparse.Namespace) -> int:
    root = arguments.sysroot.expanduser().resolve()
    if not root.is_dir():
        raise ConfigError(f"--sysroot must be a folder, and {root} is not one.")
    with redirect_stdout(sys.stderr):  # What a plugin prints must not spoil the report.
        found = report(this_host(root), arguments.platform)
    print(json.dumps(found, indent=2, default=str) if arguments.json else "\n".join(_lines(found)))
    return 0 if found["selected"] else 1


def _lines(found: Mapping[str, Any]) -> Iterator[str]:
    """Nothing is wrapped, so that a remedy can be pasted."""
    rows = found["platforms"]
    width = max([len("PLATFORM"), *(len(row["name"]) for row in rows)])
    yield f"{'PLATFORM':{width}}  {'STATUS':13}  DEVICES"
    for row in rows:
        counts = Counter(map(_device, row["devices"]))
        devices = ", ".join(f"{count} x {device}" for device, count in counts.items())
        yield f"{row['name']:{width}}  {row['status']:13}  {devices or '-'}"
        for key in ("reason", "remedy"):
            if row[key]:
                yield f"{'':{width}}  {key}: {row[key]}"
    yield f"\nSelected: {found['selected'] or 'none'}; {found['why']}."
    sections = {
        "Host": {key: value for key, value in found["host"].items() if value is not None},
        "Versions": found["versions"]
        | {
            f"{row['name']} platform": ", ".join(map(" ".join, row["versions"].items()))
            for row in rows
            if row["versions"]
        },
        "Environment": {key: repr(value) for key, value in found["environment"].items()},
    }
    for title, facts in sections.items():
        if facts:
            yield f"\n{title}"
            yield from (f"  {key}: {value}" for key, value in facts.items())


def _device(device: Mapping[str, Any]) -> str:
    memory = f"{device['memory_bytes'] / 2**30:.0f} GiB" if device["memory_bytes"] else ""
    details = ", ".join(str(detail) for detail in (device["architecture"], memory) if detail)
    return f"{device['name']} ({details})" if details else str(device["name"])
