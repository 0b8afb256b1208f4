"""The `engine` command. A command imports what is heavy only once it runs."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

import importlib_metadata

from engine.cli.flags import listed_flags, not_implemented, with_dashes
from engine.contract import EngineError

_COMMANDS = ("serve", "generate", "chat", "doctor", "bench")


def main(argv: Sequence[str] | None = None) -> int:
    words = with_dashes(sys.argv[1:] if argv is None else argv)
    # Only the command that runs is imported.
    parser = _parser(words[:1] if words and words[0] in _COMMANDS else _COMMANDS)
    arguments, unknown = parser.parse_known_args(words)
    command = import_module(f"{__name__}.{arguments.command}")
    if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
        command.add_arguments(own := argparse.ArgumentParser())
        known = listed_flags(own)
        parser.error(" ".join(not_implemented(flag, arguments.command, known) for flag in flags))
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        return int(command.run(arguments))
    except (EngineError, OSError) as error:
        print(f"engine: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser(names: Sequence[str] = _COMMANDS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="engine", description="Run and serve language models.")
    parser.add_argument("--version", action="version", version=importlib_metadata.version("core"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in names:
        module = import_module(f"{__name__}.{name}")
        # No abbreviations: a flag of vLLM's that is not implemented must not pass for another.
        module.add_arguments(
            commands.add_parser(
                name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
            )
        )
    return parser
