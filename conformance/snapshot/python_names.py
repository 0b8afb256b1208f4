"""The public Python names, read from the source, so that no dependency has a say."""

import ast
from pathlib import Path
from typing import Any

import griffe
from literals import promises

Api = dict[str, dict[str, Any]]

_SPECIAL_METHODS = ("__init__", "__call__", "__enter__", "__exit__")


def python_names(folder: Path, *modules: str) -> Api:
    """What the modules import from within their package, which lies in `folder`."""
    top = modules[0].partition(".")[0]
    package = griffe.load(top, search_paths=[folder], allow_inspection=False)
    exported = {
        f"{module}.{name}": member.final_target
        for module in modules
        for name, member in package.modules_collection[module].members.items()
        if member.is_alias and member.target_path.startswith(f"{top}.") and name[0] != "_"
    }
    reader = _Reader(package, {item.path for item in exported.values()})
    return {k: v for path, item in exported.items() for k, v in reader.entries(path, item).items()}


class _Reader:
    def __init__(self, package: Any, public: set[str]) -> None:
        self._package, self._public = package, public

    def entries(self, path: str, item: Any) -> Api:
        if item.is_function:
            return {path: self._function(item)}
        if not item.is_class:
            value = self._text(item.value)
            return {path: {"value": value, **promises(value, _docstring(item))}}
        bases, members = self._flattened(item)
        api: Api = {path: {"bases": bases}}
        if is_record := "dataclass" in item.labels:
            api[path]["decorators"] = [self._text(each.value) for each in item.decorators]
        positional = "NamedTuple" in bases or (is_record and "kw_only=True" not in str(api[path]))
        is_record |= positional
        fields = 0
        for name, member in members.items():
            if name.startswith("_") and (name not in _SPECIAL_METHODS or is_record):
                continue
            entry: dict[str, Any]
            if member.is_function:
                entry = self._function(member)
            elif "property" in member.labels:
                entry = {"property": self._text(member.annotation)}
            elif is_record:
                entry = {"field": self._text(member.annotation)}
                entry |= promises(entry["field"], _docstring(member))
                entry |= {"position": fields} if positional else {}
                entry |= {"default": self._text(member.value)} if member.value else _REQUIRED
                fields += 1
            else:
                entry = {"attribute": member.annotation and self._text(member.annotation)}
                if "class-attribute" in member.labels:
                    entry["value"] = self._text(member.value)
            if any(b.startswith("Protocol") for b in bases) or "abstractmethod" in member.labels:
                entry |= _REQUIRED
            api[f"{path}.{name}"] = entry
        return api

    def _flattened(self, item: Any) -> tuple[list[str], dict[str, Any]]:
        """Its bases and members. A private base is no promise, but what it passes on is."""
        bases: list[str] = []
        members: dict[str, Any] = {}
        for base in item.bases:
            if (text := self._text(base)).partition("[")[0] == _PRIVATE:
                further, inherited = self._flattened(self._named(base))
                bases += further
                members = inherited | members
            else:
                bases.append(text)
        return bases, members | dict(item.members)

    def _named(self, expression: Any) -> Any:
        item = self._package.modules_collection[expression.canonical_path]
        return item.final_target if item.is_alias else item

    def _function(self, function: Any) -> dict[str, Any]:
        parameters, keywords = [], []
        for parameter in function.parameters:
            kind = parameter.kind.name
            text = {"var_positional": "*", "var_keyword": "**"}.get(kind, "") + parameter.name
            text += f": {self._text(parameter.annotation)}"
            if parameter.default is not None and not kind.startswith("var_"):
                text += f" = {self._text(parameter.default)}"
            if kind in ("keyword_only", "var_keyword"):
                keywords.append(text)
            elif parameter.name not in ("self", "cls"):
                parameters.append(f"{text} /" if kind == "positional_only" else text)
        entry: dict[str, Any] = {"parameters": parameters, "returns": self._text(function.returns)}
        entry |= {"keywords": sorted(keywords)} if keywords else {}
        entry |= {"async": True} if "async" in function.labels else {}
        return entry

    def _text(self, expression: Any) -> str:
        """Private aliases and constants are written out: only their value is promised."""
        parts = expression.iterate(flat=True) if hasattr(expression, "iterate") else [expression]
        return ast.unparse(ast.parse("".join(map(self._expanded, parts)), mode="eval"))

    def _expanded(self, part: Any) -> str:
        if not isinstance(part, griffe.ExprName):
            return str(part)
        try:
            item = self._named(part)
        except (KeyError, griffe.AliasResolutionError):  # It is another package's.
            return part.name
        if item.is_class and item.path not in self._public:
            return _PRIVATE
        is_private = item.is_attribute and item.parent.is_module and item.path not in self._public
        if not is_private or str(item.value).startswith("TypeVar("):
            return part.name
        return f"({self._text(item.value)})"


def _docstring(item: Any) -> str:
    return str(item.docstring.value) if item.docstring else ""


_PRIVATE = "Private"
_REQUIRED = {"required": True}
