"""The command `engine-conformance`."""

import argparse
import io
import shlex
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from engine_conformance._check import DEFAULT_TIMEOUT, check, check_wheel
from engine_conformance._declarations import TIERS
from engine_conformance._families import _listing
from engine_conformance._report import Report, as_json, as_junit, as_text, printable
from engine_conformance._results import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if args.command == "new":
            _new(args.name, args.folder or Path(f"engine-{args.name}"), args.tensors)
            return 0
        if args.command == "families":
            return _families(args)
        if args.junit:
            _write(args.junit, b"")  # Fails early, and leaves no report of an older run.
        report = _report(args)
        print(as_json(report) if args.json else as_text(report))
        if args.junit:
            _write(args.junit, as_junit(report))
    except UsageError as error:
        print(f"engine-conformance: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0 if report.passed else 1


def _report(args: argparse.Namespace) -> Report:
    if args.command == "wheel":
        return check_wheel(args.file)
    return check(
        args.target,
        tiers=args.tier,
        options=dict(args.platform_option),
        isolated=args.isolated,
        timeout=args.timeout,
        only=args.only,
        fail_fast=args.fail_fast,
        time_limit=args.time_limit,
        model=args.model,
        real_weights=args.real_weights,
    )


def _families(args: argparse.Namespace) -> int:
    try:
        listings = _listing.list_families(args.target, dict(args.platform_option))
    except _listing.NoAnswer as error:
        print(f"engine-conformance: {printable(str(error))}", file=sys.stderr)
        return 1
    print(_listing.as_json(listings) if args.json else printable(_listing.as_text(listings)))
    return 0


def _new(name: str, folder: Path, tensors: Literal["torch", "numpy"]) -> None:
    from engine_conformance._template import write_plugin

    try:
        write_plugin(name, folder, tensors)
    except (ValueError, OSError) as error:
        raise UsageError(str(error)) from error
    print(f"Wrote {folder}. Check it with: engine-conformance check {shlex.quote(str(folder))}")


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UsageError(f"--junit cannot be written: {error}") from error


def _option(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"write KEY=VALUE, not {text!r}")
    return key, value


def _seconds(text: str) -> float:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"give a whole number of seconds above 0, not {text!r}")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="engine-conformance",
        description="Proves a hardware plugin for engine against its contract.",
        epilog="Exit status: 0 passed, 1 findings or a named tier cannot run, 2 usage error.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    # An abbreviation that works today would break with the next new flag.
    add_command = partial(commands.add_parser, allow_abbrev=False)

    plugin = add_command("check", help="check a plugin")
    plugin.add_argument(
        "--tier",
        action="append",
        default=[],
        choices=TIERS,
        help="a tier that must run; may be repeated (default: all that can run)",
    )
    plugin.add_argument(
        "--isolated",
        action="store_true",
        help="also have pip resolve the plugin with core, as in an empty environment",
    )
    plugin.add_argument(
        "--timeout",
        type=_seconds,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="time limit of the static tier (default: %(default)g)",
    )
    plugin.add_argument(
        "--time-limit",
        type=_seconds,
        metavar="SECONDS",
        help="time limit of each running check (default: 600 simulated, 1800 device, 3600 model)",
    )
    plugin.add_argument(
        "--only",
        action="extend",
        nargs="+",
        default=[],
        metavar="ID",
        help="run just these checks, such as ops.rope, device.ops.rope or all of sampling",
    )
    plugin.add_argument(
        "--fail-fast", action="store_true", help="stop at the first finding that is not waived"
    )
    plugin.add_argument(
        "--model",
        metavar="NAME",
        help="also check this model's shapes and stored dtype, with random weights, against cpu",
    )
    plugin.add_argument(
        "--real-weights", action="store_true", help="download the model's weights, and use them"
    )

    families = add_command("families", help="show the rung on which each family of models runs")
    for command in plugin, families:
        command.add_argument(
            "target", help="a source folder, a wheel, or an installed platform's name"
        )
        command.add_argument(
            "--platform-option",
            action="append",
            default=[],
            type=_option,
            metavar="KEY=VALUE",
            help="as for engine serve; may be repeated",
        )

    wheel = add_command("wheel", help="find what any wheel names and does not hold")
    wheel.add_argument("file", help="a wheel, or a source folder to build one from")

    for command in plugin, families, wheel:
        command.add_argument("--json", action="store_true", help="print the report as JSON")
    for command in plugin, wheel:
        command.add_argument("--junit", type=Path, metavar="FILE", help="also write JUnit XML")

    new = add_command("new", help="write a working plugin for a simulated device")
    new.add_argument("name", help="the platform's name, as in --platform NAME")
    new.add_argument("--folder", type=Path, help="where to write it (default: engine-NAME)")
    new.add_argument(
        "--tensors",
        choices=("torch", "numpy"),
        default="torch",
        help="the arrays that its ops work on; numpy needs no torch (default: %(default)s)",
    )
    return parser
