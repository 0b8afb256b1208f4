"""The flags that the commands share."""

import argparse
import re
import sys
from dataclasses import fields
from typing import Any

from engine._errors import ConfigError
from engine._settings import Settings, flag_name, unknown_name_message
from engine._vllm_flags import VLLM_FLAGS, without_vllm_flags
from engine.cli.flag_syntax import SHORT_FLAGS
from engine.cli.vllm_flags import given_vllm_flags

_SAMPLING_FLAGS = {
    "max_tokens": (int, "the most tokens to generate"),
    "temperature": (float, "0 is greedy"),
    "top_p": (float, "sample from the likeliest tokens that hold this much probability"),
    "top_k": (int, "sample from this many likeliest tokens"),
}


def add_engine_flags(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    parser.add_argument(
        "model_name", nargs="?", metavar="MODEL", help="a folder, or a name on the Hugging Face hub"
    )
    model = parser.add_argument("--model", help="another way to give MODEL")
    return [model, *add_setting_flags(parser, "engine", Settings)]


def add_setting_flags(
    parser: argparse.ArgumentParser, title: str, settings: type[Any]
) -> list[argparse.Action]:
    """A flag for each field that was made with `setting`. One that is not given is None."""
    group, actions = parser.add_argument_group(title), []
    for item in fields(settings):
        if not item.metadata:
            continue
        options = {key: value for key, value in item.metadata.items() if key != "minimum"}
        if item.type is bool:
            options["action"] = argparse.BooleanOptionalAction
        if options.get("metavar") == "KEY=VALUE":
            options |= {"action": "append", "type": _key_and_value}
        if item.default not in (None, False):
            options["help"] += f" (default: {'on' if item.default is True else item.default})"
        name = flag_name(item.name)
        actions.append(group.add_argument(*filter(None, (name, SHORT_FLAGS.get(name))), **options))
    return actions


def given_settings(arguments: argparse.Namespace, settings: type[Any]) -> dict[str, Any]:
    given = {item.name: getattr(arguments, item.name) for item in fields(settings)}
    return {name: value for name, value in given.items() if value is not None}


def engine_settings(arguments: argparse.Namespace, **defaults: Any) -> Settings:
    given = given_settings(arguments, Settings) | given_vllm_flags(arguments)
    given, warning = without_vllm_flags(given, flag_name)
    if warning:
        print(f"engine: warning: {warning}", file=sys.stderr)
    if arguments.model and arguments.model_name:
        raise ConfigError("The model is named twice. Give either MODEL or --model.")
    given["model"] = arguments.model or arguments.model_name or ""
    given["platform_option"] = dict(arguments.platform_option or ())
    return Settings.from_keywords(**defaults | given)


def refuse_lora_modules(settings: Settings) -> None:
    """For commands whose requests name no model, and so would all get the base model."""
    if settings.lora_modules:
        raise ConfigError(
            "--lora-modules has no effect here, since no request names an adapter. "
            "Give the adapter as MODEL, which merges it into its base model."
        )


def unknown_flag_message(flag: str, command: str, parser: argparse.ArgumentParser) -> str:
    vllm_flag = VLLM_FLAGS.get(flag.lstrip("-").replace("-", "_"))
    if vllm_flag and vllm_flag.is_always_refused:
        return str(vllm_flag.refusal(flag, None))
    known = re.findall(r"--[\w-]+", parser.format_usage())
    return f"{unknown_name_message(flag, known)}; `engine {command} --help` lists the flags."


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
