"""Watches modules as they are imported."""

import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType


class ImportHook:
    """Runs the body of each `wanted` module inside `around(module)`, and then calls `after`."""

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
