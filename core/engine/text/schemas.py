"""The part of a JSON Schema that a grammar can enforce."""

import json
import logging
import time
from collections.abc import Mapping
from functools import cache
from typing import Any

from llguidance import LLMatcher

from engine._errors import RequestError
from engine.text.references import resolve

logger = logging.getLogger(__name__)

# Given free whitespace, an unsure model may write it until max_tokens.
JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,  # As anyOf. pydantic writes its tagged unions with oneOf.
}
# Any of them may come next, so each token's time grows with their number.
_MAX_OPTIONAL_PROPERTIES = 2000
_MAX_LISTED_POINTERS = 20
_MAX_SECONDS = 2
# Many objects may refer to one list of keys, and each gets a copy.
_MAX_COPIED_CHARACTERS = 65_536

_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINED = ("allOf", "anyOf", "oneOf")
_NEVER_ENFORCED = (
    *("not", "if", "then", "else", "propertyNames", "uniqueItems"),
    *("contains", "minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
# Whether llguidance takes one of these depends on its value, so it is asked.
_SOMETIMES_ENFORCED = (
    *("format", "pattern", "patternProperties", "minProperties", "maxProperties"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)


def enforceable(
    schema: Mapping[str, Any] | str, *, strict: bool = False, name: str = "#"
) -> tuple[Any, list[str]]:
    """A copy without what cannot be enforced, and JSON pointers to that, which begin with `name`.

    A format that llguidance does not know is an annotation, and so is dropped with no warning.
    """
    try:
        root = json.loads(schema if isinstance(schema, str) else json.dumps(schema))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The schema cannot be followed: {error}. Send valid JSON.") from error
    dropped: list[str] = []
    seen, unvisited = set(), [(name, root)]
    deadline, key_rules = time.thread_time() + _MAX_SECONDS, _PropertyNames(root)
    while unvisited:
        path, node = unvisited.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        if time.thread_time() > deadline:
            raise RequestError(
                f"The schema takes over {_MAX_SECONDS} s to check. Use fewer or simpler patterns."
            )
        unvisited += reversed(_children(node, path[:200]))
        _rewrite(node)
        key_rules.rewrite(node)
        dropped += [f"{path[:200]}/{keyword}" for keyword in _drop_unenforced(node)]
        _check_size(node, path)
        if isinstance(reference := node.get("$ref"), str):
            unvisited.append((name + reference[1:], resolve(root, reference)))
    if dropped and strict:
        raise RequestError(
            f"The schema is strict, but this cannot be enforced: {_listing(dropped)}. "
            "Remove that, or set strict to false."
        )
    for pointer in dropped:
        _warn_once(pointer.rpartition("/")[2])
    return root, dropped


def not_enforced(pointers: list[str]) -> str:
    return f"The output may break these parts of the schema: {_listing(pointers)}."


@cache
def _warn_once(keyword: str) -> None:
    logger.warning("A schema's %s cannot be enforced. Check the output against it.", keyword)


def _listing(pointers: list[str]) -> str:
    more = len(pointers) - _MAX_LISTED_POINTERS
    return ", ".join(pointers[:_MAX_LISTED_POINTERS]) + (f" and {more} more" if more > 0 else "")


def _rewrite(node: dict[str, Any]) -> None:
    """Say the same in keywords that llguidance has."""
    if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)
    if node.get("not") in ({}, True):  # zod's `never`.
        del node["not"]
        node["allOf"] = [False]


class _PropertyNames:
    """Turns `propertyNames` into `properties` or `patternProperties`, where that says the same."""

    def __init__(self, root: Any) -> None:
        self._root, self._copied = root, 0

    def rewrite(self, node: dict[str, Any]) -> None:
        names = node.get("propertyNames")
        if isinstance(names, dict) and names.keys() == {"$ref"}:
            names = resolve(self._root, str(names["$ref"]))
        if not isinstance(names := {} if names is True else names, dict):
            return
        rules = {key: names[key] for key in names.keys() - {"type", "title", "description"}}
        if not rules or self._enforce(rules, node):
            del node["propertyNames"]

    def _enforce(self, rules: dict[str, Any], node: dict[str, Any]) -> bool:
        if len(rules) > 1 or node.keys() & {"properties", "patternProperties"}:
            return False
        self._copied += len(json.dumps(rules))
        values = node.get("additionalProperties", True)
        match rules if self._copied <= _MAX_COPIED_CHARACTERS else None:
            case {"enum": list(keys)} if isinstance(self._root.setdefault("$defs", {}), dict):
                # By reference, since copies of nested records would grow exponentially.
                self._root["$defs"][name := f"values-of-record-{self._copied}"] = values
                reference = {"$ref": f"#/$defs/{name}"}
                node["properties"] = {key: reference for key in keys if isinstance(key, str)}
            case {"pattern": str(pattern)} if _compiles({"type": "string", "pattern": pattern}):
                node["patternProperties"] = {pattern: values}
            case _:
                return False
        node["additionalProperties"] = False
        return True


def _drop_unenforced(node: dict[str, Any]) -> list[str]:
    dropped = [keyword for keyword in _NEVER_ENFORCED if keyword in node]
    dropped += [key for key in _SOMETIMES_ENFORCED if key in node and not _is_supported(node, key)]
    for keyword in dropped:
        del node[keyword]
    if "patternProperties" in dropped:  # Or the keys that they allowed would be forbidden.
        node.pop("additionalProperties", None)
    return [keyword for keyword in dropped if keyword != "format"]


def _is_supported(node: dict[str, Any], keyword: str) -> bool:
    """Asks about that keyword alone, so that no subschema is compiled again and again."""
    kept = ["type", keyword]
    if keyword in ("minProperties", "maxProperties"):
        kept += ["properties", "patternProperties", "required"]
        if node.get("additionalProperties") is False:  # Then "one of these keys" can be enforced.
            kept.append("additionalProperties")
    alone = {key: node[key] for key in kept if key in node}
    for key in ("properties", "patternProperties"):
        if isinstance(alone.get(key), dict):
            alone[key] = dict.fromkeys(alone[key], True)
    return _compiles(alone)


def _compiles(schema: dict[str, Any]) -> bool:
    try:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=JSON_STYLE)
    except ValueError:
        return False
    is_error, _ = LLMatcher.validate_grammar_with_warnings(grammar)
    return not is_error


def _check_size(node: dict[str, Any], path: str) -> None:
    properties, required = node.get("properties"), node.get("required")
    if isinstance(properties, dict):
        optional = len(properties.keys() - map(str, required if isinstance(required, list) else ()))
        if optional > _MAX_OPTIONAL_PROPERTIES:
            raise RequestError(
                f"The schema has {optional:,} optional properties at {path[:200]}, more than the "
                f"limit of {_MAX_OPTIONAL_PROPERTIES:,}. Require some, or nest them in groups."
            )


def _children(node: dict[str, Any], path: str) -> list[tuple[str, Any]]:
    children: list[tuple[str, Any]] = []
    for keyword, value in node.items():
        if keyword in ("properties", "patternProperties") and isinstance(value, dict):
            children += [(f"{path}/{keyword}/{key}", child) for key, child in value.items()]
        elif keyword in (*_SUBSCHEMAS, *_COMBINED) and isinstance(value, list):
            children += [(f"{path}/{keyword}/{at}", child) for at, child in enumerate(value)]
        elif keyword in _SUBSCHEMAS:
            children.append((f"{path}/{keyword}", value))
    return children
