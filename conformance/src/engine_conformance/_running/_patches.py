"""Finds what a plugin has changed in core while it ran."""

import sys
from collections.abc import Iterator
from typing import Any

from engine_conformance._running._subject import Subject
from engine_conformance._running._verdicts import Failed, Place


class Snapshot:
    def __init__(self) -> None:
        self._before: dict[str, Any] = {}

    def take(self) -> None:
        from engine import sdk

        for name in sdk.__all__:
            getattr(sdk, name)
        self._before = dict(_members())

    def verify(self, subject: Subject) -> None:
        now, changed = dict(_members()), {}
        built_in = type(subject.platform).__module__.startswith("engine.")
        for name in sorted(self._before.keys() | now.keys()):
            written = subject.first_own([_written_at(now.get(name))])
            if name in self._before:
                patched = name not in now or now[name] is not self._before[name]
            else:  # Added, or in a module that was loaded later.
                patched = written is not None and not built_in
            if patched:
                changed[name] = written
        if changed:
            raise Failed(
                "core's modules and classes hold the same objects after a run",
                f"changed: {', '.join(changed)}",
                next(filter(None, changed.values()), None),
            )


def _members() -> Iterator[tuple[str, Any]]:
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] != "engine":
            continue
        for name, value in list(vars(module).items()):
            if name.startswith("__"):
                continue
            yield f"{module_name}.{name}", value
            if isinstance(value, type) and value.__module__ == module_name:
                for member, held in vars(value).items():
                    # Not Python's own bookkeeping, such as `__annotations__`.
                    if callable(held) or not member.startswith("__"):
                        yield f"{module_name}.{name}.{member}", held


def _written_at(value: Any) -> Place:
    if isinstance(value, type):
        return Place(getattr(sys.modules.get(value.__module__), "__file__", None))
    code = getattr(value, "__code__", None) if callable(value) else None
    return Place(code.co_filename, code.co_firstlineno) if code else Place()
