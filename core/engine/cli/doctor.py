"""Show which platform would run here, what to fix, and whether MODEL fits with serve's flags."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from engine._errors import ConfigError
from engine._settings import Settings, parse_size
from engine.cli import serve
from engine.cli.flags import given_settings
from engine.cli.serve_command import serve_command
from engine.contract import Host
from engine.platforms.host import this_host
from engine.platforms.report import report
from engine.server.settings import ServerSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--sysroot",
        metavar="DIR",
        type=Path,
        default=Path("/"),
        help="read the host's files (dev, sys, proc, etc) beneath this folder",
    )
    parser.add_argument(
        "--device-memory",
        metavar="SIZE",
        type=parse_size,
        help="with MODEL: the memory of one device, such as 24G (default: what the platform says)",
    )
    serve.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    root = arguments.sysroot.expanduser().resolve()
    if not root.is_dir():
        raise ConfigError(f"--sysroot must be a folder, and {root} is not one.")
    flags = given_settings(arguments, Settings) | given_settings(arguments, ServerSettings)
    if arguments.config is not None:
        flags["config"] = arguments.config
    about_a_model = arguments.model_name is not None or arguments.device_memory is not None
    with redirect_stdout(sys.stderr):  # What a plugin prints must not end up in the report.
        if about_a_model or flags.keys() - {"platform"}:
            result = _report_with_model(this_host(root), arguments, flags)
        else:
            result, _ = report(this_host(root), arguments.platform)
    print(
        json.dumps(result, indent=2, default=str) if arguments.json else "\n".join(_lines(result))
    )
    model = result.get("model", {})
    return 0 if result["selected"] and not model.get("problem") else 1


def _report_with_model(
    host: Host, arguments: argparse.Namespace, flags: Mapping[str, Any]
) -> dict[str, Any]:
    from engine.cli.doctor_model import model_report

    if arguments.device_memory is not None and arguments.device_memory < 1:
        raise ConfigError(f"--device-memory must be above 0, not {arguments.device_memory}.")
    settings, _ = serve.settings_of(arguments)
    result, selection = report(host, settings.platform, settings.simulate)
    others = {name: value for name, value in flags.items() if name != "model"}

    def command_with(changes: Mapping[str, Any]) -> str:
        return serve_command(settings.model, {**others, **changes})

    model = model_report(host, selection, settings, arguments.device_memory, command_with)
    return result | {"model": model}


def _lines(result: Mapping[str, Any]) -> Iterator[str]:
    """Nothing is wrapped, so that a remedy can be pasted."""
    rows = result["platforms"]
    width = max([len("PLATFORM"), *(len(row["name"]) for row in rows)])
    yield f"{'PLATFORM':{width}}  {'STATUS':13}  DEVICES"
    for row in rows:
        counts = Counter(map(_device, row["devices"]))
        devices = ", ".join(f"{count} x {device}" for device, count in counts.items())
        yield f"{row['name']:{width}}  {row['status']:13}  {devices or '-'}"
        for key in ("reason", "remedy"):
            if row[key]:
                yield f"{'':{width}}  {key}: {row[key]}"
    yield f"\nSelected: {result['selected'] or 'none'}; {result['why']}."
    sections = {
        "Host": {key: value for key, value in result["host"].items() if value is not None},
        "Versions": result["versions"]
        | {
            f"{row['name']} platform": ", ".join(map(" ".join, row["versions"].items()))
            for row in rows
            if row["versions"]
        },
        "Environment": {key: repr(value) for key, value in result["environment"].items()},
    }
    for title, values in sections.items():
        if values:
            yield f"\n{title}"
            yield from (f"  {key}: {value}" for key, value in values.items())
    if "model" in result:
        from engine.cli.doctor_model import model_lines

        yield from model_lines(result["model"], ready=bool(result["selected"]))


def _device(device: Mapping[str, Any]) -> str:
    memory = f"{device['memory_bytes'] / 2**30:.0f} GiB" if device["memory_bytes"] else ""
    details = ", ".join(str(detail) for detail in (device["architecture"], memory) if detail)
    return f"{device['name']} ({details})" if details else str(device["name"])
