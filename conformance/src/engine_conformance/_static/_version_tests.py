"""Finds code that compares versions as text or as plain integers."""

import ast
import re
from collections.abc import Iterator, Mapping

from engine_conformance._results import Finding
from engine_conformance._static._requirements import SKEW
from engine_conformance._static._source import Source


def naive_version_tests(sources: Mapping[str, Source]) -> Iterator[Finding]:
    """Code that takes the wrong branch, or raises, on `2.10`, `2.9.0rc1` or `2.9.0+cpu`."""
    for source in sources.values():
        for node in source.every(ast.Compare, ast.Call, ast.ListComp, ast.GeneratorExp):
            if _is_naive(source, node):
                yield source.finding(
                    node,
                    SKEW,
                    expected="a test that holds for rc, dev and local versions too",
                    found=f"{ast.unparse(node)} treats a version as plain text or integers",
                    fix="Compare packaging.version.Version(text).release.",
                )


def _is_naive(source: Source, node: ast.AST) -> bool:
    match node:
        case ast.Compare(left=left, ops=[op], comparators=[right]):
            # torch's version is a str that orders as versions do.
            ordered = isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE)
            return any(
                _is_version(source, one)
                and re.match(r"\d+\.\d", source.text(other) or "")
                and not (ordered and source.qualified(one) == "torch.__version__")
                for one, other in ((left, right), (right, left))
            )
        case (
            ast.Call(func=ast.Name(id="map"), args=[ast.Name(id="int"), parts])
            | ast.ListComp(
                elt=ast.Call(func=ast.Name(id="int")),
                generators=[ast.comprehension(iter=parts, ifs=[])],
            )
            | ast.GeneratorExp(
                elt=ast.Call(func=ast.Name(id="int")),
                generators=[ast.comprehension(iter=parts, ifs=[])],
            )
        ):
            match parts:
                case ast.Call(func=ast.Attribute(attr="split", value=text)):
                    return _is_version(source, text)
    return False


def _is_version(source: Source, node: ast.expr) -> bool:
    if isinstance(node, ast.Name) and source.qualified(node) is None:
        node = source.assigned(node) or node
    if isinstance(node, ast.Call) and source.qualified(node.func) == "importlib.metadata.version":
        return True
    text = source.qualified(node) or ast.unparse(node)
    return bool(
        re.fullmatch(r"[\w.]+\.(__version__|packages\[[^]]+]|packages\.get\([^)]+\))", text)
    )
