"""Whether one method can stand in for the contract's."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from functools import cached_property
from inspect import Parameter
from types import FunctionType
from typing import Any

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def signature_fault(ours: Any, theirs: Any) -> str | None:
    """Core passes arguments by position, but for the keyword-only, and may leave out defaults.

    A parameter under another name than the contract's is a fault all the same, unless it is
    positional-only: it shows a method that was written for another signature.
    """
    if isinstance(ours, property):
        return "is a method" if isinstance(theirs, FunctionType) else None
    function = theirs.__func__ if isinstance(theirs, staticmethod | classmethod) else theirs
    if function is None or isinstance(function, property | cached_property):
        return f"is {'None' if function is None else 'a property'}, not a method"
    if not isinstance(function, FunctionType):
        return None
    if inspect.iscoroutinefunction(function):
        return "is async"
    receiver = [] if isinstance(theirs, staticmethod) else [None]
    wanted = list(inspect.signature(ours).parameters.values())[1:]
    fault = _call_fault(wanted, inspect.signature(function, follow_wrapped=False), receiver)
    if fault or not _passes_arguments_on(function):
        return fault
    return _call_fault(wanted, inspect.signature(function), receiver)


def _call_fault(
    wanted: list[Parameter], signature: inspect.Signature, receiver: list[None]
) -> str | None:
    shown = f"takes ({', '.join(map(_written, signature.parameters.values()))})"
    for passed in wanted, [p for p in wanted if p.default is p.empty]:
        positional = [p.name for p in passed if p.kind in _POSITIONAL]
        keywords = {p.name: None for p in passed if p.kind is Parameter.KEYWORD_ONLY}
        try:
            signature.bind(*receiver, *positional, **keywords)
        except TypeError as error:
            return f"{shown}: {error}"
    names = [p.name for p in wanted if p.kind in _POSITIONAL]
    taken = [p for p in signature.parameters.values() if p.kind in _POSITIONAL]
    for name, other in zip(names, taken[len(receiver) :], strict=False):
        # A leading underscore marks a parameter as unused.
        written = other.name.lstrip("_")
        is_free = other.kind is Parameter.POSITIONAL_ONLY and written not in names
        if written not in (name, "") and not is_free:
            return f"{shown}: {other.name} stands where {name} is passed"
    return None


def _written(parameter: Parameter) -> str:
    return str(parameter.replace(annotation=Parameter.empty, default=Parameter.empty))


def _passes_arguments_on(function: FunctionType) -> bool:
    """Whether it is a decorator's wrapper that hands its arguments on as they came.

    Another may add or consume some, and then the signature of what it wraps says nothing.
    """
    definition = _definition(function.__code__)
    if definition is None or not hasattr(function, "__wrapped__"):
        return False
    own = definition.args
    forwarded = [p.arg for p in (*own.posonlyargs, *own.args)]
    forwarded += [f"*{own.vararg.arg}"] if own.vararg else []
    changed = own.kwarg and any(
        isinstance(node, ast.Subscript | ast.Attribute) and ast.unparse(node.value) == own.kwarg.arg
        for node in ast.walk(definition)
    )
    return not changed and any(
        isinstance(node, ast.Call)
        and list(map(ast.unparse, node.args)) == forwarded
        and not any(keyword.arg for keyword in node.keywords)
        for node in ast.walk(definition)
    )


def _definition(code: Any) -> ast.FunctionDef | None:
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    return definition if isinstance(definition, ast.FunctionDef) else None


def body_fault(ours: FunctionType, theirs: Any) -> tuple[str, str] | None:
    """The check and the fault, if the source shows a stub or a result of the wrong kind."""
    function = _definition(theirs)
    if function is None or "return" not in ours.__annotations__:
        return None
    statements = [s for s in function.body if not _is_constant(s)]
    if statements and ast.unparse(statements[0]).startswith("raise NotImplementedError"):
        return "static.missing-member", "only raises NotImplementedError"
    nodes = list(_own_nodes(function))
    values = [n.value for n in nodes if isinstance(n, ast.Return) and n.value]
    results = [value for value in values if ast.unparse(value) != "None"]
    promised = str(ours.__annotations__["return"])
    if promised == "None":
        # A call may well give None.
        if given := [value for value in results if not isinstance(value, ast.Call)]:
            return (
                "static.return-value",
                f"returns {ast.unparse(given[0])}, where the contract has None",
            )
    elif (
        not results and "None" not in promised and not any(isinstance(n, ast.Raise) for n in nodes)
    ):
        return "static.return-value", "returns nothing, where the contract has a result"
    return None


def _is_constant(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield child
            yield from _own_nodes(child)
