"""What a tool's schema says of each argument, for formats whose text does not tell its type."""

from collections.abc import Iterator, Mapping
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


class Parameters:
    """The schema is a client's, and may be malformed anywhere."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._types: dict[str, frozenset[str]] = {}

    def types(self, key: str) -> frozenset[str]:
        """None at all if the schema does not say."""
        if key not in self._types:
            nodes = list(self._branches(self.root))
            tables = [node.get("properties") for node in nodes]
            named = [table[key] for table in tables if isinstance(table, Mapping) and key in table]
            schemas = named or [node.get("additionalProperties") for node in nodes]
            self._types[key] = self.types_of(*schemas)
        return self._types[key]

    def types_of(self, *schemas: object) -> frozenset[str]:
        return frozenset(name for node in self._branches(*schemas) for name in _types(node))

    def texts(self, schema: object) -> list[str | None] | bool:
        """The strings, and null, that it lists. True for any string, and False if it asks more."""
        listed: list[str | None] = []
        any_string = False
        for node in self._branches(schema):
            ways = len(node.keys() & {"$ref", *_BRANCHING})
            if node.keys() & _STRING_RULES or ways + bool(_types(node)) != 1:
                return False
            if not _types(node) <= {"string", "null"} or {"enum", "const"} <= node.keys():
                return False
            if node.keys() & {"enum", "const"}:
                listed += [v for v in _values(node) if _TYPE_NAMES[type(v)] in _types(node)]
            else:
                listed += [None] if "null" in _types(node) else []
                any_string |= "string" in _types(node)
        return any_string or (listed if any(text is not None for text in listed) else False)

    def _branches(self, *schemas: object) -> Iterator[Schema]:
        seen, unvisited = set(), list(schemas)
        while unvisited:
            if isinstance(node := unvisited.pop(), Mapping) and id(node) not in seen:
                seen.add(id(node))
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
