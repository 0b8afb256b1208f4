"""The `engine` command. A command imports what is heavy only once it runs."""

import argparse
import sys
from collections.abc import Sequence

import importlib_metadata

from engine.cli import bench, chat, doctor, generate, serve
from engine.cli.flags import not_implemented, with_dashes
from engine.contract import EngineError

_COMMANDS = {"serve": serve, "generate": generate, "chat": chat, "doctor": doctor, "bench": bench}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, unknown = parser.parse_known_args(
        with_dashes(sys.argv[1:] if argv is None else argv)
    )
    if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
        parser.error(" ".join(not_implemented(flag, arguments.command) for flag in flags))
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except (EngineError, OSError) as error:
        print(f"engine: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="engine", description="Run and serve language models.")
    parser.add_argument("--version", action="version", version=importlib_metadata.version("core"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        # No abbreviations: a flag of vLLM's that is not implemented must not pass for another.
        module.add_arguments(
            commands.add_parser(
                name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
            )
        )
    return parser
