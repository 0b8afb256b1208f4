"""The vLLM flags that `engine serve` parses but does not implement. --help leaves them out."""

import argparse
from collections.abc import Collection
from typing import Any

from engine._settings import flag_name
from engine._vllm_flags import VLLM_FLAGS

_ARGUMENTS: dict[str, dict[str, Any]] = {
    "switches": {"action": argparse.BooleanOptionalAction},
    "values": {},
    "lists": {"nargs": "+"},
    "json": {"metavar": "JSON"},
}


def add_vllm_flags(parser: argparse.ArgumentParser, own: Collection[str]) -> list[argparse.Action]:
    """`own` names the settings that the command implements itself."""
    return [
        parser.add_argument(
            flag_name(name), dest=f"vllm_{name}", help=argparse.SUPPRESS, **_ARGUMENTS[flag.kind]
        )
        for name, flag in VLLM_FLAGS.items()
        if name not in own and not flag.is_always_refused
    ]


def given_vllm_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, f"vllm_{name}", None) for name in VLLM_FLAGS}
    return {name: value for name, value in given.items() if value is not None}


def vllm_flag_errors(arguments: argparse.Namespace) -> list[str]:
    given = given_vllm_flags(arguments).items()
    found = (VLLM_FLAGS[name].refusal(flag_name(name), value) for name, value in given)
    return [refusal for refusal in found if refusal]
