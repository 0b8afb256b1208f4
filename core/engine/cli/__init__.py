"""The `engine` command. A command imports what is heavy only once it runs."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

import importlib_metadata

from engine.cli.flags import listed_flags, not_implemented
from engine.cli.spelling import spelled_out
from engine.cli.vllm_flags import refusals
from engine.contract import EngineError

_COMMANDS = ("serve", "generate", "chat", "doctor", "bench")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parse(sys.argv[1:] if argv is None else argv)
        return int(import_module(f"{__name__}.{arguments.command}").run(arguments))
    except (EngineError, OSError) as error:
        print(f"engine: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    words = spelled_out(argv)
    # Only the command that runs is imported.
    parser = _parser(words[:1] if words and words[0] in _COMMANDS else _COMMANDS)
    arguments, unknown = parser.parse_known_args(words)
    problems = refusals(arguments)
    if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
        own = argparse.ArgumentParser()
        import_module(f"{__name__}.{arguments.command}").add_arguments(own)
        problems += [not_implemented(flag, arguments.command, listed_flags(own)) for flag in flags]
    if problems or unknown:
        parser.error(" ".join(problems) or f"unrecognized arguments: {' '.join(unknown)}")
    return arguments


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
