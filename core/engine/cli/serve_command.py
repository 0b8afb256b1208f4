"""Writes settings back as the `engine serve` command that gives them."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from engine._settings import LONGEST_THAT_FITS, flag_name


def serve_command(model: str, flags: Mapping[str, Any]) -> str:
    """`flags` are as argparse gives them. API keys are left out, since this goes in bug reports."""
    words = ["engine", "serve", shlex.quote(model)]
    for name, value in flags.items():
        words += ["--api-key", '"$API_KEY"'] if name == "api_key" else _words(name, value)
    return " ".join(words)


def _words(name: str, value: Any) -> Iterator[str]:
    flag = flag_name(name)
    if isinstance(value, bool):
        yield flag if value else flag_name(f"no_{name}")
    elif name == "platform_option":
        yield from (f"{flag} {shlex.quote('='.join(pair))}" for pair in value)
    elif name == "max_model_len" and value == LONGEST_THAT_FITS:
        yield f"{flag} auto"
    else:
        yield flag
        yield from (shlex.quote(str(item)) for item in (value if type(value) is list else [value]))
