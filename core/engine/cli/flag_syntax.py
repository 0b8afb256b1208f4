"""vLLM's flag syntax that argparse lacks: underscores, aliases, and dotted keys of JSON flags."""

import json
import re
from argparse import ArgumentTypeError
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from engine._errors import ConfigError
from engine._settings import parse_size
from engine._vllm_flags import ALIASES

SHORT_FLAGS = {
    "--tensor-parallel-size": "-tp",
    "--data-parallel-size": "-dp",
    "--quantization": "-q",
    "--speculative-config": "-sc",
}
_LONG_FLAGS = ALIASES | {short: long for long, short in SHORT_FLAGS.items()}
# Any other word with one dash may be a prompt.
_NAME = "|".join([r"--[a-zA-Z][\w-]*", *map(re.escape, _LONG_FLAGS)])
_FLAG = re.compile(rf"({_NAME})(?:\.([^=\s]+))?(?:=(.*))?", re.DOTALL)


def long_form(flag: str) -> str:
    """`--max_model_len` is `--max-model-len`, and `-cc` is `--compilation-config`."""
    flag = flag.replace("_", "-")
    return _LONG_FLAGS.get(flag, flag)


def normalize_argv(argv: Sequence[str]) -> list[str]:
    """With each flag in its long form, and dotted flags such as `-cc.mode=3` gathered as JSON."""
    end = argv.index("--") if "--" in argv else len(argv)
    words: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = iter(re.sub(r"^-O(?=\d$)", "-O=", word) for word in argv[:end])
    for word in rest:
        if not (parts := _FLAG.fullmatch(word)):
            words.append(word)
            continue
        flag, path, value = long_form(parts[1]), parts[2], parts[3]
        if path is None:
            words.append(flag if value is None else f"{flag}={value}")
            continue
        if value is None and (value := next(rest, "--")).startswith("--"):
            raise ConfigError(f"{word} needs a value.")
        if flag not in objects:
            words.append(flag)  # In place, since it may end the previous flag's list.
        set_dotted(objects.setdefault(flag, {}), path, value)
    for flag, content in objects.items():
        if sum(word.partition("=")[0] == flag for word in words) > 1:
            raise ConfigError(f"{flag} is given both whole and with dots. Use one of the two.")
        words[words.index(flag)] = f"{flag}={json.dumps(content)}"
    return [*words, *argv[end:]]


def set_dotted(target: dict[str, Any], path: str, text: str) -> None:
    """`a.b` sets a nested key. `a.b+` adds items, with commas between them, to a list."""
    value: Any = text.split(",") if path.endswith("+") else _value(text)
    for key in reversed(path.removesuffix("+").split(".")):
        value = {key: value}
    _merge(target, value)


def _merge(target: dict[str, Any], more: dict[str, Any]) -> None:
    for key, value in more.items():
        match target.get(key), value:
            case dict() as present, dict():
                _merge(present, value)
            case list() as present, list():
                present.extend(value)
            case _:
                target[key] = value


def _value(text: str) -> Any:
    if text in ("True", "False", "None"):  # The string "False" is truthy in a chat template.
        return {"True": True, "False": False, "None": None}[text]
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ArgumentTypeError):
        return parse_size(text)
    return text
