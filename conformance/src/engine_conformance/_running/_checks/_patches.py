"""The check that a plugin leaves core's modules and classes unchanged while it runs."""

import sys
from typing import Any

from engine_conformance._running._assertions import Location, require
from engine_conformance._running._checks._registry import CheckList
from engine_conformance._running._checks._worker import runs
from engine_conformance._running._fixtures._harness import Harness

checks = CheckList()


@checks.add(
    "worker.patches",
    "core's modules and classes are unchanged after a run",
    suspect="platform.create_worker",
    fix="Subclass the sdk's class and pass your own object, in place of changing core's.",
)
def unpatched(harness: Harness) -> None:
    runs(harness)
    harness.close()
    assert harness.core_watch is not None, "`watch_core` comes before the first check"
    patches = {}
    for change in harness.core_watch.changes():
        written_at = harness.under_test.first_own([_definition(change.value)])
        # Libraries add names too, as `torch.compile` does to the modules that it traces.
        if written_at or not change.is_new:
            patches[change.name] = written_at
    require(
        not patches,
        "core's modules and classes hold the same objects after a run",
        f"changed: {', '.join(patches)}",
        next(filter(None, patches.values()), None),
    )


def _definition(value: Any) -> Location:
    if isinstance(value, type):
        return Location(getattr(sys.modules.get(value.__module__), "__file__", None))
    code = getattr(value, "__code__", None) if callable(value) else None
    return Location(code.co_filename, code.co_firstlineno) if code else Location()
