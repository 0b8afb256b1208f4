"""`--config FILE`: flags as a YAML mapping, as vLLM reads them.

Each entry is turned into command-line words for argparse. The file is read as YAML nodes, since
`yaml.safe_load` would turn the name 1.10 into 1.1 and the key 007 into 7, let a repeated key pass,
and lose the line numbers.
"""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from engine._errors import ConfigError
from engine._settings import json_object
from engine.cli.flag_syntax import long_form, set_dotted
from engine.cli.flags import unknown_flag_message
from engine.cli.vllm_flags import vllm_flag_errors


class _Loader(yaml.SafeLoader):
    """Reads 1e6 as a number, as JSON does. In YAML 1.1 it is a string."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$"), list("-0123456789")
)


AddFlags = Callable[[argparse.ArgumentParser], list[argparse.Action]]


def fill_from_file(arguments: argparse.Namespace, add_flags: AddFlags) -> None:
    """Give each flag that the command line left out the value that the file has for it."""
    from_file = _parse_file(arguments.config, add_flags)
    if arguments.model_name:
        from_file.model = None
    if from_file.platform_option and arguments.platform_option:
        arguments.platform_option[:0] = from_file.platform_option
    for name, value in vars(from_file).items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, value)


def _parse_file(path: str, add_flags: AddFlags) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    actions = {flag: action for action in add_flags(parser) for flag in action.option_strings}
    parsed, seen = parser.parse_args([]), set()
    dotted: dict[str, dict[str, Any]] = {}
    for key, value in _entries(path):
        name, _, subkey = str(key.value).strip().lstrip("-").partition(".")
        flag = long_form(f"--{name}")
        try:
            if flag not in actions:
                raise ConfigError(unknown_flag_message(flag, "serve", parser))
            if (action := actions[flag]) in seen and not (subkey and flag in dotted):
                raise ConfigError(f"{flag} is set twice. Keep one.")
            seen.add(action)
            if subkey:
                set_dotted(dotted.setdefault(flag, {}), subkey, _dotted_text(flag, value))
                words = [f"{flag}={json.dumps(dotted[flag])}"]
            else:
                words = list(_words(flag, action, value))
            parser.parse_args(words, parsed)
            # These are checked again later, but only here is the line known.
            if errors := vllm_flag_errors(parsed):
                raise ConfigError(errors[0])
            if action.metavar == "JSON" and words and action.help != argparse.SUPPRESS:
                json_object(action.dest, getattr(parsed, action.dest))
        except (ConfigError, argparse.ArgumentError, yaml.YAMLError) as error:
            raise ConfigError(f"{path}, line {key.start_mark.line + 1}: {error}") from error
    return parsed


def _entries(path: str) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        # Given a file and not its bytes, PyYAML's errors quote no line, which may hold an API key.
        with Path(path).expanduser().open("rb") as file:
            root = yaml.compose(file, _Loader)
    except OSError as error:
        raise ConfigError(f"Cannot read --config {path}: {error.strerror}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"{path} is not valid YAML in UTF-8: {cause}") from error
    if root is None or _is_null(root):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold lines of `flag: value`, such as `port: 8000`.")
    return list(root.value)


def _words(flag: str, action: argparse.Action, value: yaml.Node) -> Iterator[str]:
    """The entry as it would be typed on the command line."""
    if _is_null(value) or (action.nargs == "+" and value.value == []):
        # A template that was left unfilled must not start a server without its key or TLS.
        if action.dest.startswith(("api_key", "ssl_")):
            raise ConfigError(f"{flag} is empty. Give it a value, or leave it out.")
    elif action.nargs == 0:
        if (on := yaml.SafeLoader.bool_values.get(str(value.value).lower())) is None:
            raise ConfigError(f"{flag} must be true or false.")
        yield flag if on else next(other for other in action.option_strings if other != flag)
    elif isinstance(value, yaml.ScalarNode):
        yield f"{flag}={value.value}"
    elif action.metavar == "KEY=VALUE":
        for item in value.value:
            parts = item if isinstance(value, yaml.MappingNode) else [item]
            yield f"{flag}={'='.join(_text(flag, part) for part in parts)}"
    elif isinstance(value, yaml.MappingNode) and action.metavar == "JSON":
        yield f"{flag}={_json(flag, value)}"
    elif isinstance(value, yaml.SequenceNode) and action.nargs == "+":
        words = [_text(flag, item) for item in value.value]
        if any(word.startswith("-") for word in words):
            raise ConfigError(f"In a list, no value of {flag} may begin with a dash.")
        yield from (flag, *words)
    else:
        raise ConfigError(f"{flag} takes a plain value. If that is one, put it in quotes.")


def _dotted_text(flag: str, node: yaml.Node) -> str:
    is_text = node.tag == "tag:yaml.org,2002:str" and not getattr(node, "style", None)
    return str(node.value) if is_text else _json(flag, node)


def _json(flag: str, node: yaml.Node) -> str:
    try:
        return json.dumps(_Loader("").construct_document(node), default=str)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{flag} cannot be written as JSON: {error}.") from error


def _text(flag: str, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ConfigError(f"Each value of {flag} must be plain, not a list or a mapping.")
    return str(node.value)


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"
