"""The flags that the commands share."""

import argparse
import sys
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from engine._errors import ConfigError
from engine._settings import Settings, flag_name, unknown_name, without_vllm_flags
from engine._vllm_flags import VLLM_FLAGS
from engine.cli.spelling import SHORT_FLAGS
from engine.cli.vllm_flags import stated_vllm_flags

_SAMPLING_FLAGS = {
    "max_tokens": (int, "the most tokens to generate"),
    "temperature": (float, "0 is greedy"),
    "top_p": (float, "sample from the likeliest tokens that hold this much probability"),
    "top_k": (int, "sample from this many likeliest tokens"),
}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model_name", nargs="?", metavar="MODEL", help="a folder, or a name on the Hugging Face hub"
    )
    group = parser.add_argument_group("engine")
    group.add_argument("--model", help="another way to give MODEL")
    add_flags(group, Settings)


def add_flags(group: argparse._ArgumentGroup, settings: type[Any]) -> None:
    """A flag for each field that was made with `setting`. One that is not given is None."""
    for item in fields(settings):
        if not item.metadata:
            continue
        flag: dict[str, Any] = dict(item.metadata)
        if item.type is bool:
            flag["action"] = argparse.BooleanOptionalAction
        if flag.get("metavar") == "KEY=VALUE":
            flag |= {"action": "append", "type": _key_and_value}
        if item.default not in (None, False):
            flag["help"] += f" (default: {'on' if item.default is True else item.default})"
        name = flag_name(item.name)
        group.add_argument(*filter(None, (name, SHORT_FLAGS.get(name))), **flag)


def stated(arguments: argparse.Namespace, settings: type[Any]) -> dict[str, Any]:
    given = {item.name: getattr(arguments, item.name) for item in fields(settings)}
    return {name: value for name, value in given.items() if value is not None}


def engine_settings(arguments: argparse.Namespace, **defaults: Any) -> Settings:
    given = stated(arguments, Settings) | stated_vllm_flags(arguments)
    given, warning = without_vllm_flags(given, flag_name)
    if warning:
        print(f"engine: warning: {warning}", file=sys.stderr)
    if arguments.model and arguments.model_name:
        raise ConfigError("The model is named twice. Give either MODEL or --model.")
    given["model"] = arguments.model or arguments.model_name or ""
    given["platform_option"] = dict(arguments.platform_option or ())
    return Settings.from_keywords(**defaults | given)


def listed_flags(parser: argparse.ArgumentParser) -> list[str]:
    """The long flags that --help shows."""
    shown = (action for action in parser._actions if action.help != argparse.SUPPRESS)
    return [flag for action in shown for flag in action.option_strings if flag.startswith("--")]


def not_implemented(flag: str, command: str, known: Collection[str] = ()) -> str:
    if (theirs := VLLM_FLAGS.get(flag.lstrip("-").replace("-", "_"))) and theirs.is_always_refused:
        return str(theirs.refusal(flag, None))
    return f"{unknown_name(flag, known)}; `engine {command} --help` lists the flags."


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling (defaults come from generation_config.json)")
    for name, (kind, help) in _SAMPLING_FLAGS.items():
        group.add_argument(flag_name(name), type=kind, help=help)
    group.add_argument("--stop", action="append", metavar="TEXT", help="stop here; may be repeated")


def sampling_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name) for name in (*_SAMPLING_FLAGS, "stop")}
    return {name: value for name, value in given.items() if value is not None}


def _key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form KEY=VALUE")
    return key.strip(), value.strip()
