"""Notices changes to core's modules and classes, however they are made."""

import importlib.machinery
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType, ModuleType
from typing import Any

_MISSING = object()


class ImportWatch:
    """Runs the body of each module of a package inside `around(module)`."""

    def __init__(
        self,
        wanted: Callable[[str], bool],
        around: Callable[[ModuleType], AbstractContextManager[object]] = nullcontext,
        after: Callable[[ModuleType], None] = lambda module: None,
    ) -> None:
        self._wanted, self._around, self._after = wanted, around, after
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if self._wanted(name) else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def watched(module: ModuleType) -> None:
            with self._around(module):
                execute(module)
            self._after(module)

        spec.loader.exec_module = watched  # type: ignore[method-assign]
        return spec


class CoreWatch:
    """Remembers each module of core as its import left it, so it loads none by itself."""

    def __init__(self, exclude: Callable[[str], bool] = lambda name: False) -> None:
        self._modules: dict[str, tuple[ModuleType, dict[str, Any]]] = {}

        def wanted(name: str) -> bool:
            return name.partition(".")[0] == "engine" and not exclude(name)

        for name, module in list(sys.modules.items()):
            if wanted(name):
                self._remember(module)
        ImportWatch(wanted, after=self._remember)

    def changes(self) -> list[str]:
        """The dotted names that were replaced, added or deleted."""
        changed = []
        for name, (module, before) in self._modules.items():
            now = dict(_members(module))
            names = {
                key
                for key in before.keys() | now.keys()
                if before.get(key, _MISSING) is not now.get(key, _MISSING)
                and (key in before or not _added_by_core(key, now[key]))
            }
            if sys.modules.get(name) is not module:
                names.add(name)
            changed += [key for key in names if key.rpartition(".")[0] not in names]
        # As the plugin spells them: `engine.contract.Host`, without its private module.
        return sorted(re.sub(r"^(engine\.\w+)\._[a-z]\w*\.", r"\1.", name) for name in changed)

    def _remember(self, module: ModuleType) -> None:
        self._modules[module.__name__] = module, dict(_members(module))


def _members(owner: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    prefix = prefix or owner.__name__
    for name, value in list(vars(owner).items()):
        # Python itself adds data such as `__annotations__` and `__slotnames__` on first use.
        if name.startswith("__") and not callable(value):
            continue
        key = f"{prefix}.{name}"
        yield key, value
        if isinstance(value, FunctionType):
            yield f"{key}.__code__", value.__code__
            yield f"{key}.__defaults__", value.__defaults__
        elif isinstance(value, type) and (value.__module__, value.__name__) == (prefix, name):
            yield from _members(value, key)


def _added_by_core(key: str, value: Any) -> bool:
    """An imported submodule becomes an attribute of its package."""
    return isinstance(value, ModuleType) and value.__name__ == key
