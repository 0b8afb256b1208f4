"""`--config FILE`: flags as a YAML mapping, as vLLM reads them."""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import yaml

from engine._errors import ConfigError
from engine.cli.flags import listed_flags, not_implemented


def fill_from_file(
    arguments: argparse.Namespace, add_arguments: Callable[[argparse.ArgumentParser], None]
) -> None:
    """Give each flag that the command line left out the value that the file has for it."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_arguments(parser)
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    del actions["--config"]
    found, seen = parser.parse_args([]), set()
    for key, value in _entries(arguments.config):
        flag = "--" + str(key.value).strip().lstrip("-").replace("_", "-")
        try:
            if flag not in actions:
                raise ConfigError(not_implemented(flag, "serve", listed_flags(parser)))
            if (action := actions[flag]) in seen:
                raise ConfigError(f"{flag} is set twice. Keep one.")
            seen.add(action)
            parser.parse_args(list(_words(flag, action, value)), found)
        except (ConfigError, argparse.ArgumentError, yaml.YAMLError) as error:
            where = f"{arguments.config}, line {key.start_mark.line + 1}"
            raise ConfigError(f"{where}: {error}") from error

    if arguments.model_name:
        found.model = None
    if found.platform_option and arguments.platform_option:
        arguments.platform_option[:0] = found.platform_option
    for name, setting in vars(found).items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, setting)


def _entries(path: str) -> list[tuple[yaml.Node, yaml.Node]]:
    # Nodes keep a value as it was typed: YAML's own types would turn the name 1.10 into 1.1.
    try:
        root = yaml.compose(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(f"Cannot read --config {path}: {error.strerror}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        # The message's quotation of the file is left out, since the line may hold a key.
        cause = " ".join(line.strip() for line in str(error).splitlines() if line[:4].strip())
        raise ConfigError(f"{path} is not valid YAML in UTF-8: {cause}") from error
    if root is None or _is_null(root):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold lines of `flag: value`, such as `port: 8000`.")
    return list(root.value)


def _words(flag: str, action: argparse.Action, value: yaml.Node) -> Iterator[str]:
    """The entry as it would be typed on the command line."""
    if _is_null(value):
        if action.dest == "api_key":  # A template left unfilled must not open the server.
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
        yield f"{flag}={json.dumps(yaml.safe_load(yaml.serialize(value)), default=str)}"
    elif isinstance(value, yaml.SequenceNode) and action.nargs == "+":
        words = [_text(flag, item) for item in value.value]
        if any(word.startswith("-") for word in words):
            raise ConfigError(f"In a list, no value of {flag} may begin with a dash.")
        yield from (flag, *words)
    else:
        raise ConfigError(f"{flag} takes a plain value. If that is one, put it in quotes.")


def _text(flag: str, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ConfigError(f"Each value of {flag} must be plain, not a list or a mapping.")
    return str(node.value)


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"
