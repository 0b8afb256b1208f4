"""A wheel's Python files, parsed, with the names that they import resolved."""

import ast
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

from engine_conformance._results import Finding
from engine_conformance._wheel import Wheel

Node = TypeVar("Node", bound=ast.AST)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_IMPORTERS = ("importlib.import_module", "__import__")
_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


@dataclass(frozen=True)
class Import:
    """`import module`, `from module import name`, or `import_module("module")`."""

    node: ast.AST
    module: str
    name: str | None = None

    @property
    def dotted(self) -> str:
        return f"{self.module}.{self.name}" if self.name else self.module


class Source:
    def __init__(self, name: str, file: str, tree: ast.Module) -> None:
        self.name, self.file, self.tree = name, file, tree
        self.package = name if file.endswith("__init__.py") else name.rpartition(".")[0]
        self._nodes = list(ast.walk(tree))
        self.parents = {child: node for node in self._nodes for child in ast.iter_child_nodes(node)}
        self._rebound: set[ast.AST] = set()
        self._bindings = self._bind()

    def every(self, *kinds: type[Node]) -> list[Node]:
        return [node for node in self._nodes if isinstance(node, kinds)]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def finding(self, node: ast.AST, check: str, *, expected: str, found: str, fix: str) -> Finding:
        line = getattr(node, "lineno", None)
        return Finding(
            check=check, expected=expected, found=found, fix=fix, file=self.file, line=line
        )

    @cached_property
    def imports(self) -> list[Import]:
        found = [Import(node, a.name) for node in self.every(ast.Import) for a in node.names]
        for node in self.every(ast.ImportFrom):
            module = self._absolute(node.module or "", node.level)
            found += [Import(node, module, None if a.name == "*" else a.name) for a in node.names]
        for call in self.every(ast.Call):
            if call.args and self.qualified(call.func) in _IMPORTERS:
                text, anchor = self.text(call.args[0]), self.package
                for argument in [*call.args[1:2], *(keyword.value for keyword in call.keywords)]:
                    anchor = self.text(argument) or ""
                if text and (anchor or not text.startswith(".")):
                    level = len(text) - len(text.lstrip("."))
                    found.append(Import(call, self._absolute(text[level:], level, anchor)))
        return found

    def binding(self, name: ast.Name) -> ast.AST | None:
        """What binds the name in the nearest scope that has it."""
        for scope in self.ancestors(name):
            if bound := self._bindings.get((scope, name.id)):
                return bound
        return None

    def qualified(self, node: ast.AST) -> str | None:
        """The dotted name of an imported or built-in name, or of an attribute of one."""
        if isinstance(node, ast.Attribute):
            base = self.qualified(node.value)
            return base and f"{base}.{node.attr}"
        if not isinstance(node, ast.Name):
            return None
        bound = self.binding(node)
        if not isinstance(bound, ast.alias):
            return None if bound else node.id
        statement = self.parents[bound]
        if isinstance(statement, ast.ImportFrom):
            return f"{self._absolute(statement.module or '', statement.level)}.{bound.name}"
        return bound.name if bound.asname else node.id

    def text(self, node: ast.AST, depth: int = 0) -> str | None:
        """The value of a string expression, if it can be told without running anything."""
        parts: list[ast.expr]
        match node:
            case ast.Constant(value=str(value)):
                return value
            case ast.Name(id="__name__"):
                return self.name
            case ast.Name(id="__package__"):
                return self.package
            case ast.Name() if depth < 8 and (assigned := self.assigned(node)):
                parts = [assigned]
            case ast.FormattedValue():
                parts = [node.value]
            case ast.JoinedStr():
                parts = node.values
            case ast.BinOp(op=ast.Add()) if depth < 8:
                parts = [node.left, node.right]
            case _:
                return None
        texts = [self.text(part, depth + 1) for part in parts]
        return None if None in texts else "".join(filter(None, texts))

    def assigned(self, name: ast.Name) -> ast.expr | None:
        """The value of a variable that is set once."""
        bound = self.binding(name)
        if bound is None or bound in self._rebound:
            return None
        statement = self.parents[bound]
        return statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None

    def is_rebound(self, bound: ast.AST) -> bool:
        return bound in self._rebound

    def only_for_typing(self, node: ast.AST) -> bool:
        path = [node, *self.ancestors(node)]
        return any(
            isinstance(outer, ast.If)
            and ast.unparse(outer.test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING")
            and inner in outer.body
            for inner, outer in pairwise(path)
        )

    def may_fail(self, node: ast.AST) -> bool:
        """Whether the code around it carries on after an ImportError."""
        for outer in self.ancestors(node):
            if isinstance(outer, FUNCTIONS):
                break
            caught: list[ast.AST | None] = []
            if isinstance(outer, ast.Try) and node in outer.body:
                caught = [h.type for h in outer.handlers if not isinstance(h.body[-1], ast.Raise)]
            elif isinstance(outer, ast.With):
                caught = [item for item in outer.items if "suppress(" in ast.unparse(item)]
            for kinds in caught:
                if kinds is None or any(
                    isinstance(n, ast.Name) and n.id in _IMPORT_ERRORS for n in ast.walk(kinds)
                ):
                    return True
            node = outer
        return False

    @cached_property
    def names(self) -> frozenset[str] | None:
        """What the module defines, or None if only running it would tell."""
        names = {name for scope, name in self._bindings if scope is self.tree}
        names.update(name for node in self.every(ast.Global) for name in node.names)
        used = {node.id for node in self.every(ast.Name)}
        dynamic = names & {"*", "__getattr__"} or used & {"globals", "exec", "locals", "__path__"}
        replaced = any(self.qualified(node) == "sys.modules" for node in self.every(ast.Attribute))
        return None if dynamic or replaced else frozenset(names)

    def _bind(self) -> dict[tuple[ast.AST, str], ast.AST]:
        bindings: dict[tuple[ast.AST, str], ast.AST] = {}
        for node in self._nodes:
            match node:
                case ast.alias():
                    name = node.asname or node.name.partition(".")[0]
                case ast.Name(ctx=ast.Store()):
                    name = node.id
                case ast.arg():
                    name = node.arg
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    name = node.name
                case _:
                    continue
            scopes = (ast.Module, ast.ClassDef, *FUNCTIONS)
            scope = next(outer for outer in self.ancestors(node) if isinstance(outer, scopes))
            # A class's names are not seen from its methods, so they are left out.
            if not isinstance(scope, ast.ClassDef):
                first = bindings.setdefault((scope, name), node)
                if first is not node:
                    self._rebound.add(first)
        return bindings

    def _absolute(self, module: str, level: int, anchor: str | None = None) -> str:
        if not level:
            return module
        parts = (anchor or self.package).split(".")
        return ".".join(filter(None, [*parts[: max(1, len(parts) - level + 1)], module]))


def parse(wheel: Wheel) -> tuple[dict[str, Source], list[Finding]]:
    """The modules by name, and a finding for each that is not Python."""
    sources, findings = {}, []
    for name, file in wheel.modules.items():
        if not file.endswith(".py"):
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                sources[name] = Source(name, file, ast.parse((wheel.root / file).read_bytes()))
        except (SyntaxError, ValueError) as error:
            findings.append(
                Finding(
                    check="static.import",
                    expected="valid Python",
                    found=f"{type(error).__name__}: {error}",
                    fix="Correct the file.",
                    file=file,
                    line=getattr(error, "lineno", None),
                )
            )
    return sources, findings
