"""Code that goes past the contract and the sdk, read from the source so that no path is missed."""

import ast
import importlib.util
import re
from collections.abc import Iterator, Mapping

from engine_conformance._results import Finding
from engine_conformance._static._names import dotted_strings
from engine_conformance._static._source import Source
from engine_conformance._wheel import Wheel, within

PUBLIC = ("engine.contract", "engine.sdk")
REACH = "static.reach-into-core"
PATCH = "static.monkey-patch"
PATCH_FIX = (
    "Subclass it and pass your own object. If that cannot be done, the contract needs a change."
)
_SETTERS = re.compile(r"setattr|delattr|.*\.patch(\.object|\.multiple|\.dict)?")


def reaches(wheel: Wheel, sources: Mapping[str, Source]) -> Iterator[Finding]:
    for source in sources.values():
        for node, name in core_names(source):
            parts = name.split(".")
            private = any(part.startswith("_") and not part.endswith("__") for part in parts)
            if name != "engine" and not wheel.owns(name) and (private or not within(name, *PUBLIC)):
                yield source.finding(
                    node,
                    REACH,
                    expected="only the top-level names of engine.contract and engine.sdk",
                    found=f"{name}, which any release of core may move",
                    fix="Use what engine.contract or engine.sdk exports.",
                )


def core_names(source: Source) -> Iterator[tuple[ast.AST, str]]:
    """Each mention of something in core: by import, by attribute, or in a string."""
    for item in source.imports:
        if within(item.dotted, "engine"):
            yield item.node, item.dotted
    for node in source.every(ast.Attribute):
        name = source.qualified(node)
        if name and within(name, "engine") and not isinstance(source.parents[node], ast.Attribute):
            yield node, name
    for string, text in dotted_strings(source):
        if text.startswith("engine.") and (
            re.search(r":|\.\w+\.[A-Z]\w+$", text)
            or importlib.util.find_spec(".".join(text.split(".")[:2]))
        ):
            yield string, text.replace(":", ".")


def patches(wheel: Wheel, sources: Mapping[str, Source]) -> Iterator[Finding]:
    expected = "core stays as it is"
    for source in sources.values():
        for node in source.every(ast.Attribute, ast.Subscript, ast.Call):
            name = _changed(source, node)
            if name and within(name, "engine") and not wheel.owns(name):
                found = f"{name} is changed"
                yield source.finding(node, PATCH, expected=expected, found=found, fix=PATCH_FIX)
    for file in wheel.files:
        if file.startswith("engine/") and wheel.name != "core":
            found = "the wheel installs a file into core's package"
            fix = "Move it into the plugin's own package."
            yield Finding(check=PATCH, expected=expected, found=found, fix=fix, file=file)


def _changed(source: Source, node: ast.AST) -> str | None:
    match node:
        case ast.Attribute(ctx=ast.Store() | ast.Del()):
            return source.qualified(node)
        case ast.Subscript(ctx=ast.Store() | ast.Del()):
            owner = source.qualified(node.value)
            return source.text(node.slice) if owner == "sys.modules" else owner
        case ast.Call(args=[first, *_]) if _SETTERS.fullmatch(source.qualified(node.func) or ""):
            return source.qualified(first) or source.text(first)
    return None
