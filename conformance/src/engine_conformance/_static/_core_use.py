"""In the child: each use of the contract and the sdk in the source, against the installed core.

This covers the lines that only a device would reach.
"""

import ast
import dataclasses
import importlib
import inspect
from collections.abc import Iterator
from typing import Any, get_type_hints

from engine_conformance._results import Finding
from engine_conformance._static._boundary import PUBLIC, REACH, core_names
from engine_conformance._static._session import Session
from engine_conformance._static._source import Source
from engine_conformance._wheel import within

SIGNATURE = "static.signature"


def check_core_use(session: Session) -> None:
    for source in session.sources.values():
        for finding in [*_names(source), *_calls(source), *_fields(source), *_spreads(source)]:
            session.add(finding)


def _names(source: Source) -> Iterator[Finding]:
    for node, name in core_names(source):
        if within(name, *PUBLIC) and name not in PUBLIC:
            package, member = ".".join(name.split(".")[:2]), name.split(".")[2]
            if (
                not member.startswith("_")
                and member not in importlib.import_module(package).__all__
            ):
                yield source.finding(
                    node,
                    REACH,
                    expected=f"a name that {package} exports",
                    found=f"{package} has no {member}",
                    fix="Correct the name, or require the release of core that added it.",
                )


def _calls(source: Source) -> Iterator[Finding]:
    for call in source.every(ast.Call):
        callee = _exported(source, call.func)
        if not callable(callee) or any(isinstance(a, ast.Starred) for a in call.args):
            continue
        try:
            signature = inspect.signature(callee)
        except ValueError:  # Exceptions have none.
            continue
        keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
        try:
            signature.bind_partial(*call.args, **keywords)
            if len(keywords) == len(call.keywords):
                signature.bind(*call.args, **keywords)
        except TypeError as error:
            yield source.finding(
                call,
                SIGNATURE,
                expected=f"a call of {ast.unparse(call.func)}({', '.join(signature.parameters)})",
                found=str(error),
                fix="Pass what the installed core takes.",
            )


def _fields(source: Source) -> Iterator[Finding]:
    for node in source.every(ast.Attribute):
        record = _record(source, node.value)
        if (
            record
            and node.attr not in record.__dataclass_fields__
            and not hasattr(record, node.attr)
        ):
            yield source.finding(
                node,
                SIGNATURE,
                expected=f"a field of {record.__name__}: {', '.join(record.__dataclass_fields__)}",
                found=f"{record.__name__} has no {node.attr}",
                fix="Read a field that the record has.",
            )


def _spreads(source: Source) -> Iterator[Finding]:
    """`Mine(**vars(batch))` fails on the first request after core has added an optional field."""
    for call in source.every(ast.Call):
        if _exported(source, call.func) or source.qualified(call.func) == "dict":
            continue
        for keyword in call.keywords:
            match keyword.value if keyword.arg is None else None:
                case ast.Attribute(attr="__dict__", value=spread):
                    record = _record(source, spread)
                case ast.Call(func=function, args=[spread]) if source.qualified(function) in (
                    "vars",
                    "dataclasses.asdict",
                ):
                    record = _record(source, spread)
                case _:
                    continue
            if record:
                yield source.finding(
                    call,
                    SIGNATURE,
                    expected="the plugin's types still work when a record gains a field",
                    found=f"every field of {record.__name__} is passed to {ast.unparse(call.func)},"
                    " so a field that core adds is an unexpected keyword",
                    fix="Pass the fields that you need by name.",
                )


def _exported(source: Source, node: ast.AST) -> Any:
    package, _, member = (source.qualified(node) or "").rpartition(".")
    return getattr(importlib.import_module(package), member, None) if package in PUBLIC else None


def _record(source: Source, node: ast.AST) -> Any:
    """The contract's record that an expression holds, as far as annotations tell."""
    kind = None
    if isinstance(node, ast.Name):
        bound = source.binding(node)
        if isinstance(bound, ast.arg) and bound.annotation and not source.is_rebound(bound):
            kind = _exported(source, bound.annotation)
    elif isinstance(node, ast.Attribute) and (outer := _record(source, node.value)):
        try:
            kind = get_type_hints(outer).get(node.attr)
        except NameError:  # Its annotations name torch, which the contract does not import.
            return None
    return kind if dataclasses.is_dataclass(kind) else None
