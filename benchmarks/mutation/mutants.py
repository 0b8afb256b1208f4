"""Every small change that a fixed set of rules can make to a Python file."""

import ast
import copy
import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

_OPERATORS: dict[type, type] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mult,
    ast.Mod: ast.FloorDiv,
    ast.Pow: ast.Mult,
    ast.LShift: ast.RShift,
    ast.RShift: ast.LShift,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
    ast.And: ast.Or,
    ast.Or: ast.And,
}
_COMPARISONS: dict[type, tuple[type, ...]] = {
    ast.Lt: (ast.LtE, ast.GtE),
    ast.LtE: (ast.Lt, ast.Gt),
    ast.Gt: (ast.GtE, ast.LtE),
    ast.GtE: (ast.Gt, ast.Lt),
    ast.Eq: (ast.NotEq,),
    ast.NotEq: (ast.Eq,),
    ast.Is: (ast.IsNot,),
    ast.IsNot: (ast.Is,),
    ast.In: (ast.NotIn,),
    ast.NotIn: (ast.In,),
}
# Operators that are spelt as functions, as they are in code that builds a graph.
_PAIRS = (("min", "max"), ("minimum", "maximum"), ("add", "subtract"), ("multiply", "divide"))
_OPPOSITES = {one: other for pair in _PAIRS for one, other in (pair, pair[::-1])}
# As numpy, torch and OpenVINO name them.
_NARROWER = {
    "float": ("half", "bfloat16"),
    "float32": ("float16",),
    "f32": ("f16", "bf16"),
    "int64": ("int16", "int8"),
    "int32": ("int16", "int8"),
    "i64": ("i16", "i8"),
    "i32": ("i16", "i8"),
}
_CASTS = ("float", "to", "astype", "contiguous", "copy", "clone")


@dataclass(frozen=True, kw_only=True)
class Mutant:
    id: str
    """It stays the same when other lines of the file change."""
    file: str
    line: int
    kind: str
    change: str
    lines: range
    """If one of these runs, the changed code does."""
    source: str
    """The whole file, with the change."""


def mutants(file: str, source: str) -> Iterator[Mutant]:
    tree, seen = ast.parse(source), Counter[str]()
    for parent, node, statement in list(_sites(tree, None)):
        for kind, replacement in _replacements(node, parent):
            change = f"{_shown(node)}  ->  {_shown(replacement)}"
            key = f"{file} {_shown(statement)} {change}"
            seen[key] += 1
            _replace(parent, node, replacement)
            mutated = ast.unparse(tree)
            _replace(parent, replacement, node)
            yield Mutant(
                id=hashlib.sha256(f"{key} {seen[key]}".encode()).hexdigest()[:12],
                file=file,
                line=node.lineno,
                kind=kind,
                change=change if node is statement else f"{change}  in  {_shown(statement)}",
                lines=range(statement.lineno, node.lineno + 1),
                source=mutated,
            )


def _sites(
    parent: ast.AST, statement: ast.stmt | None
) -> Iterator[tuple[ast.AST, ast.expr | ast.stmt, ast.stmt]]:
    """Each node outside annotations, with its parent and its statement."""
    annotations = getattr(parent, "annotation", None), getattr(parent, "returns", None)
    for node in ast.iter_child_nodes(parent):
        if node not in annotations:
            inner = node if isinstance(node, ast.stmt) else statement
            if inner and isinstance(node, ast.expr | ast.stmt):
                yield parent, node, inner
            yield from _sites(node, inner)


def _replacements(node: ast.AST, parent: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    match node:
        case ast.BinOp() | ast.AugAssign() | ast.BoolOp() if type(node.op) in _OPERATORS:
            yield "operator", _with(node, op=_OPERATORS[type(node.op)]())
        case ast.UnaryOp():
            yield "operator", node.operand
        case ast.Compare():
            for index, old in enumerate(node.ops):
                for new in _COMPARISONS[type(old)]:
                    ops = [*node.ops[:index], new(), *node.ops[index + 1 :]]
                    yield "comparison", _with(node, ops=ops)
        case ast.Constant(value=bool(value)):
            yield "constant", ast.Constant(not value)
        case ast.Constant(value=int(value)):
            yield from (("constant", _number(value + step)) for step in (1, -1))
        case ast.Constant(value=float(value)):
            yield "constant", _number(2 * value or 1.0)
        case ast.Name(id=name, ctx=ast.Load()) if name in ("min", "max"):
            yield "operator", _with(node, id=_OPPOSITES[name])
        case ast.Attribute(attr=name, ctx=ast.Load()) if name in _OPPOSITES:
            yield "operator", _with(node, attr=_OPPOSITES[name])
        case ast.Attribute(attr=name, ctx=ast.Load()):
            yield from (("cast", _with(node, attr=new)) for new in _NARROWER.get(name, ()))
        case ast.Call(func=ast.Attribute(attr=name, value=uncast)) if name in _CASTS:
            yield "cast", uncast
    if _is_droppable(node, parent):
        yield "statement", ast.Pass()


def _is_droppable(node: ast.AST, parent: ast.AST) -> bool:
    """A first assignment is not: without it there is only a NameError, which anything finds."""
    match node:
        case ast.Expr(value=ast.Call()) | ast.AugAssign() | ast.Raise():
            return True
        case ast.Continue() | ast.Break() | ast.Delete():
            return True
        case ast.Assign(targets=[ast.Attribute() | ast.Subscript()]):
            return True
        case ast.Assign(targets=[target]):
            return isinstance(parent, ast.If) or _names(target) <= _names(node.value)
    return False


def _names(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


def _number(value: float) -> ast.expr:
    """A negative `Constant` would lose its brackets, as in `-1 ** 2`."""
    return ast.parse(repr(value), mode="eval").body


def _with(node: ast.AST, **fields: object) -> ast.AST:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _replace(parent: ast.AST, old: ast.AST, new: ast.AST) -> None:
    for field, value in ast.iter_fields(parent):
        if value is old:
            setattr(parent, field, new)
        elif isinstance(value, list) and old in value:
            value[value.index(old)] = new


def _shown(node: ast.AST) -> str:
    return ast.unparse(node).partition("\n")[0]
