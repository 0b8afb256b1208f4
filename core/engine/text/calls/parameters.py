"""What a tool's schema says of each argument, for formats whose text does not tell its type."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from engine.text.references import resolve

Schema = Mapping[str, Any]

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_BRANCHING = ("anyOf", "oneOf", "allOf")
_STRING_RULES = {"pattern", "format", "minLength", "maxLength", "allOf"}
# Many keys may refer to one large definition, and the parser runs on the server's event loop.
_MAX_STEPS = 250_000


class Parameters:
    """The schema is a client's, and may be malformed anywhere."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._types: dict[str | None, frozenset[str]] = {}
        self._is_text: dict[str, bool] = {}
        self._steps = 0

    def types(self, key: str) -> frozenset[str]:
        """Empty if the schema does not say, or has taken too long to read."""
        name = key if key in self._members else None
        if name not in self._types and self._steps < _MAX_STEPS:
            self._types[name] = self.types_of(*self._members[name])
        return self._types.get(name, frozenset())

    def is_text(self, key: str) -> bool:
        """Whether a grammar has that argument written bare, and not as JSON."""
        if key not in self._is_text:
            self._is_text[key] = bool(self.texts(self.root.get("properties", {}).get(key)))
        return self._is_text[key]

    def types_of(self, *schemas: object) -> frozenset[str]:
        return frozenset(name for node in self._branches(*schemas) for name in _types(node))

    def texts(self, schema: object) -> list[str | None] | bool:
        """The strings, and null, that it lists. True for any string, and False if it asks more."""
        listed: list[str | None] = []
        any_string = False
        for node in self._branches(schema):
            ways, types = len(node.keys() & {"$ref", *_BRANCHING}), _types(node)
            if node.keys() & _STRING_RULES or ways + bool(types) != 1:
                return False
            if not types <= {"string", "null"} or {"enum", "const"} <= node.keys():
                return False
            if node.keys() & {"enum", "const"}:
                listed += [v for v in _values(node) if _TYPE_NAMES[type(v)] in types]
            else:
                listed += [None] if "null" in types else []
                any_string |= "string" in types
        return any_string or (listed if any(text is not None for text in listed) else False)

    @cached_property
    def _members(self) -> dict[str | None, list[object]]:
        """The schemas that each key has in any branch. None stands for all other keys."""
        members: dict[str | None, list[object]] = {None: []}
        for node in self._branches(self.root):
            members[None].append(node.get("additionalProperties"))
            if isinstance(properties := node.get("properties"), Mapping):
                for key, schema in properties.items():
                    members.setdefault(key, []).append(schema)
        return members

    def _branches(self, *schemas: object) -> Iterator[Schema]:
        seen, unvisited = set(), list(schemas)
        while unvisited:
            self._steps += 1
            if isinstance(node := unvisited.pop(), Mapping) and id(node) not in seen:
                seen.add(id(node))
                self._steps += len(_values(node))
                yield node
                for keyword in _BRANCHING:
                    unvisited += node[keyword] if isinstance(node.get(keyword), list) else ()
                if isinstance(reference := node.get("$ref"), str):
                    unvisited.append(resolve(self.root, reference))


def _values(node: Schema) -> list[Any]:
    listed = node.get("enum")
    return [node["const"]] if "const" in node else listed if isinstance(listed, list) else []


def _types(node: Schema) -> set[str]:
    if (stated := node.get("type")) is None:
        return {_TYPE_NAMES[type(value)] for value in _values(node)}
    names = {str(name) for name in (stated if isinstance(stated, list) else [stated])}
    return names | {"null"} if node.get("nullable") is True else names
