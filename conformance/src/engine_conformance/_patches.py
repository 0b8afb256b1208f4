"""Detects monkey patches of core's modules and classes, in the static and the running tiers."""

import re
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from engine_conformance._import_hook import ImportHook

_MISSING = object()


class Change(NamedTuple):
    name: str
    """As a plugin spells it: `engine.contract.Host.read`, without the private module."""
    value: Any
    """What the name holds now. None if it was deleted."""
    is_new: bool


class CoreWatch:
    """Remembers each module of core as its import left it, so it loads none by itself."""

    def __init__(self, exclude: Callable[[str], bool]) -> None:
        self._modules: dict[str, tuple[ModuleType, dict[str, Any]]] = {}

        def wanted(name: str) -> bool:
            return name.partition(".")[0] == "engine" and not exclude(name)

        for name, module in list(sys.modules.items()):
            if wanted(name):
                self._remember(module)
        self._hook = ImportHook(wanted, after=self._remember)

    def changes(self) -> list[Change]:
        """The names that were replaced, added or deleted."""
        changes = []
        for name, (module, before) in self._modules.items():
            now = dict(_members(module))
            names = {
                key
                for key in before.keys() | now.keys()
                if before.get(key, _MISSING) is not now.get(key, _MISSING)
            }
            if sys.modules.get(name) is not module:
                names.add(name)
            changes += [
                Change(_public_name(key), now.get(key), is_new=key in now and key not in before)
                for key in names
                # Of a name that changed, the members are not listed too.
                if key.rpartition(".")[0] not in names
                and (key in before or not self._added_by_core(module, key, now.get(key)))
            ]
        return sorted(changes, key=lambda change: change.name)

    def close(self) -> None:
        sys.meta_path.remove(self._hook)

    def _added_by_core(self, package: ModuleType, key: str, value: Any) -> bool:
        """A package gains each submodule as it is imported, and each lazy export at first use."""
        if isinstance(value, ModuleType):
            return value.__name__ == key
        name = key.removeprefix(f"{package.__name__}.")
        return name in getattr(package, "__all__", ()) and any(
            members.get(f"{module}.{name}", _MISSING) is value
            for module, (_, members) in self._modules.items()
        )

    def _remember(self, module: ModuleType) -> None:
        self._modules[module.__name__] = module, dict(_members(module))


def _members(owner: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    prefix = prefix or owner.__name__
    for name, value in list(vars(owner).items()):
        # Python itself adds data such as `__annotations__` and `__slotnames__` on first use.
        # `torch.compile` adds functions such as `__compiled_fn_1`, and deletes them later.
        if name.startswith("__") and not (name.endswith("__") and callable(value)):
            continue
        key = f"{prefix}.{name}"
        yield key, value
        if isinstance(value, FunctionType):
            yield f"{key}.__code__", value.__code__
            yield f"{key}.__defaults__", value.__defaults__
        elif isinstance(value, type) and (value.__module__, value.__name__) == (prefix, name):
            yield from _members(value, key)


def _public_name(name: str) -> str:
    return re.sub(r"^(engine\.\w+)\._[a-z]\w*\.", r"\1.", name)
