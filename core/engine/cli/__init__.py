"""The `engine` command. Each subcommand imports torch and the like only when it runs."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

import importlib_metadata

from engine.cli.flag_syntax import normalize_argv
from engine.cli.flags import unknown_flag_message
from engine.cli.vllm_flags import vllm_flag_errors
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
    words = normalize_argv(argv)
    # Only the command that runs is imported.
    parser = _parser(words[:1] if words and words[0] in _COMMANDS else _COMMANDS)
    arguments, unknown = parser.parse_known_args(words)
    problems = vllm_flag_errors(arguments)
    if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
        subparser = argparse.ArgumentParser()
        import_module(f"{__name__}.{arguments.command}").add_arguments(subparser)
        problems += [unknown_flag_message(flag, arguments.command, subparser) for flag in flags]
    if problems or unknown:
        parser.error(" ".join(problems) or f"unrecognized arguments: {' '.join(unknown)}")
    return arguments


def _parser(names: Sequence[str] = _COMMANDS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="engine", description="Run and serve language models.")
    parser.add_argument("--version", action="version", version=importlib_metadata.version("core"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in names:
        module = import_module(f"{__name__}.{name}")
        # No abbreviations: an unimplemented vLLM flag must not be taken for a longer one.
        module.add_arguments(
            commands.add_parser(
                name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
            )
        )
    return parser
