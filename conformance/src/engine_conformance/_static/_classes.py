"""In the child: each of the plugin's classes, against the classes of core that it implements."""

import ast
import inspect
import sys
import textwrap
from abc import ABC
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import FunctionType
from typing import Any

from engine import contract
from engine_conformance._static._boundary import PUBLIC, REACH
from engine_conformance._static._session import Location, Session
from engine_conformance._static._signatures import body_fault, signature_fault
from engine_conformance._wheel import within

MISSING = "static.missing-member"
_OPS = (contract.Ops, contract.ExpertOps, contract.ParallelOps)
# These count only where their feature is declared: a plugin for 1.0 may have its own `softmax`.
_SINCE_1_1: tuple[tuple[contract.Feature, type, type], ...] = (
    (contract.Feature.PRIMITIVES, contract.Ops, contract.PrimitiveOps),
    (contract.Feature.ROUTED_EXPERTS, contract.Ops, contract.RoutedExpertOps),
    (contract.Feature.LATENT_ATTENTION, contract.Ops, contract.LatentOps),
    (contract.Feature.ATTENTION_SINKS, contract.AttentionBackend, contract.SupportsSinks),
    (contract.Feature.POOLING, contract.Worker, contract.SupportsPooling),
    (contract.Feature.LORA, contract.Ops, contract.LoraOps),
    (contract.Feature.LORA, contract.Worker, contract.SupportsLora),
)
"""A feature, the class that it extends, and the protocol that it adds to that."""


def check_classes(session: Session, features: frozenset[contract.Feature]) -> None:
    calls = [call for source in session.sources.values() for call in source.every(ast.Call)]
    called = {ast.unparse(call.func).rpartition(".")[2].partition("[")[0] for call in calls}
    classes = [cls for cls in _subclasses(object) if session.wheel.owns(str(cls.__module__))]
    # A library of the plugin's may bring classes too.
    parts = (
        contract.PlatformInterface,
        contract.Worker,
        contract.AttentionBackend,
        contract.Compiler,
    )
    classes += [cls for part in parts for cls in _subclasses(part) if not _is_core(cls)]
    for cls in dict.fromkeys(classes):
        if interfaces := _interfaces(cls):
            is_base = bool(cls.__subclasses__()) or ABC in cls.__bases__ or _own_abstracts(cls)
            wanted = _wanted(interfaces, features)
            _check_class(session, cls, wanted, complete=cls.__name__ in called or not is_base)
    _check_local_classes(session)


def _wanted(interfaces: list[type], features: frozenset[contract.Feature]) -> dict[str, type]:
    """Each method that a class needs, and the class of core that describes it."""
    wanted = {name: base for base in reversed(interfaces) for name in _public_methods(base)}
    for feature, extended, protocol in _SINCE_1_1:
        for name in _public_methods(protocol):
            if feature not in features:
                wanted.pop(name, None)
            elif extended in interfaces:
                wanted[name] = protocol
    return wanted


def _check_class(session: Session, cls: type, wanted: dict[str, type], complete: bool) -> None:
    location = _location(session, cls)
    missing = set(getattr(cls, "__abstractmethods__", ()))
    for name, base in wanted.items():
        owner = next((c for c in cls.__mro__ if name in vars(c)), None)
        if owner is None or (_is_core(owner) and _is_protocol(owner)):
            missing.add(name)
        elif not _is_core(owner):
            _check_method(session, cls, base, name, complete)
    if missing and complete:
        _report_missing(session, location, cls.__name__, missing)
    if _answers_anything(cls):
        session.report(
            MISSING,
            session.defined_at(inspect.getattr_static(cls, "__getattr__")),
            expected="a member that is missing raises AttributeError",
            found=f"{cls.__name__}.__getattr__ answers any name",
            fix="Delete __getattr__: it hides what the class lacks.",
        )
    if location[0]:
        inherited = {name for base in cls.__mro__ if _is_core(base) for name in _privates(base)}
        for name in sorted(_privates(cls) & inherited):
            session.report(
                REACH,
                location,
                expected="a subclass uses only the public members of core's class",
                found=f"{cls.__name__} uses or replaces {name}, which is private to its base",
                fix="Keep your own attribute under another name, or override a public method.",
            )


def _check_method(session: Session, cls: type, base: type, name: str, complete: bool) -> None:
    ours, theirs = vars(base)[name], inspect.getattr_static(cls, name)
    location = session.defined_at(theirs)
    location = location if location[0] else _location(session, cls)
    title = f"{base.__name__}.{name}"
    if fault := signature_fault(ours, theirs):
        session.report(
            "static.signature",
            location,
            expected=f"the signature of {title}{_parameters(ours)}",
            found=f"{name} {fault}",
            fix="Use the contract's parameters, in its order. Give any others a default.",
        )
    elif complete and isinstance(ours, FunctionType) and (problem := body_fault(ours, theirs)):
        check, found = problem
        expected = f"an implementation of {title}"
        fix = "Do and return what the contract's docstring says."
        session.report(check, location, expected=expected, found=f"{name} {found}", fix=fix)


def _parameters(member: Any) -> str:
    if isinstance(member, property):
        return ", a property"
    return f"({', '.join(inspect.signature(member).parameters)})"


def _check_local_classes(session: Session) -> None:
    """A class inside a function does not exist until that runs, so its source is read."""
    for source in session.sources.values():
        for node in source.every(ast.ClassDef):
            local = any(isinstance(outer, ast.FunctionDef) for outer in source.ancestors(node))
            if not local or len(node.bases) != 1:
                continue
            written = node.bases[0]
            name = source.qualified(
                written.value if isinstance(written, ast.Subscript) else written
            )
            base = getattr(contract, (name or "").removeprefix("engine.contract."), None)
            defined = {getattr(n, "name", getattr(n, "id", None)) for n in ast.walk(node)}
            if missing := set(getattr(base, "__abstractmethods__", ())) - defined:
                _report_missing(session, (source.file, node.lineno), node.name, missing)


def _report_missing(session: Session, location: Location, name: str, missing: set[str]) -> None:
    session.report(
        MISSING,
        location,
        expected="every member that the contract requires",
        found=f"{name} lacks {', '.join(sorted(missing))}",
        fix="Implement them as engine.contract describes.",
    )


def _interfaces(cls: type) -> list[type]:
    """The classes of core that it inherits from, and the protocols that it evidently follows."""
    if _is_protocol(cls):
        return []
    found = [base for base in cls.__mro__ if _is_core(base)]

    def share(protocol: type) -> float:
        names = _public_methods(protocol)
        return sum(hasattr(cls, name) for name in names) / len(names)

    # Kernels are often named after the ops that they serve, but they place no weights.
    if share(contract.Ops) > 0.5 and (hasattr(cls, "constant") or hasattr(cls, "matrix")):
        found += [protocol for protocol in _OPS if share(protocol) > 0]
    if issubclass(cls, contract.PlatformInterface) and share(contract.SupportsSimulation):
        found.append(contract.SupportsSimulation)
    return found


def _public_methods(cls: type) -> list[str]:
    members = vars(cls).items()
    return [k for k, v in members if isinstance(v, FunctionType | property) and k[0] != "_"]


def _own_abstracts(cls: type) -> bool:
    return any(getattr(v, "__isabstractmethod__", False) for v in vars(cls).values())


def _answers_anything(cls: type) -> bool:
    if getter := inspect.getattr_static(cls, "__getattr__", None):
        with suppress(Exception):
            bare = type(cls)(cls.__name__, (cls,), {"__module__": __name__})
            bare.__abstractmethods__ = frozenset()  # type: ignore[attr-defined]
            getter(object.__new__(bare), "a_member_that_no_contract_has")
            return True
    return False


@cache
def _privates(cls: type) -> set[str]:
    """The private methods that its source defines, and the private attributes that it uses."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    except (OSError, TypeError, SyntaxError):
        return set()
    names = {name for name, value in vars(cls).items() if isinstance(value, FunctionType)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "super()"):
            names.add(node.attr)
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


def _location(session: Session, cls: type) -> Location:
    source = session.sources.get(cls.__module__)
    if source is None:
        return None, None
    lines = [node.lineno for node in source.every(ast.ClassDef) if node.name == cls.__name__]
    return source.file, next(iter(lines), None)


def _subclasses(cls: type) -> Iterator[type]:
    seen, pending = {cls}, [cls]
    while pending:
        direct: list[type] = type.__subclasses__(pending.pop())
        for subclass in direct:
            if subclass not in seen:
                seen.add(subclass)
                pending.append(subclass)
                if subclass.__module__ != __name__ and subclass.__module__ in sys.modules:
                    yield subclass


def _is_core(cls: type) -> bool:
    return within(cls.__module__, *PUBLIC)


def _is_protocol(cls: Any) -> bool:
    return bool(vars(cls).get("_is_protocol"))
