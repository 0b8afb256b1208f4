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
    """Core may pass any argument by position or by name, and leave out one that has a default."""
    if isinstance(ours, property):
        return "is a method" if isinstance(theirs, FunctionType) else None
    function = theirs.__func__ if isinstance(theirs, staticmethod | classmethod) else theirs
    if function is None or isinstance(function, property | cached_property):
        return f"is {'None' if function is None else 'a property'}, not a method"
    if not isinstance(function, FunctionType):
        return None
    if inspect.iscoroutinefunction(function):
        return "is async"
    wanted = list(inspect.signature(ours).parameters.values())[1:]
    signature = inspect.signature(function)
    receiver = [] if isinstance(theirs, staticmethod) else [None]
    positional = [p.name for p in wanted if p.kind in _POSITIONAL]
    keywords = {p.name: None for p in wanted if p.kind is Parameter.KEYWORD_ONLY}
    taken = [p.name for p in signature.parameters.values() if p.kind in _POSITIONAL]
    shown = f"takes ({', '.join(signature.parameters)})"
    try:
        signature.bind(*receiver, *positional, **keywords)
        signature.bind(*receiver, **dict.fromkeys(positional), **keywords)
        signature.bind(*receiver, **{p.name: None for p in wanted if p.default is p.empty})
    except TypeError as error:
        return f"{shown}: {error}"
    for name, other in zip(positional, taken[len(receiver) :], strict=False):
        if name != other:
            return f"{shown}: {other} stands where {name} is passed"
    return None


def body_fault(ours: FunctionType, theirs: Any) -> tuple[str, str] | None:
    """The check and the fault, if the source shows a stub or a result of the wrong kind."""
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(theirs))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    if not isinstance(function, ast.FunctionDef) or "return" not in ours.__annotations__:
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
            return "static.return-value", f"returns {ast.unparse(given[0])}, where None is due"
    elif (
        not results and "None" not in promised and not any(isinstance(n, ast.Raise) for n in nodes)
    ):
        return "static.return-value", "returns nothing, where a result is due"
    return None


def _is_constant(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield child
            yield from _own_nodes(child)
