"""The entry points, as far as the metadata tells."""

import importlib.metadata
from collections.abc import Iterator

from packaging.utils import canonicalize_name

from engine_conformance._core import installed_platforms
from engine_conformance._results import Finding
from engine_conformance._targets import Target
from engine_conformance._wheel import ENTRY_POINT_GROUP

CHECK = "static.entry-point"


def invalid_entry_points(target: Target) -> Iterator[Finding]:
    wheel = target.wheel
    every = wheel.distribution.entry_points
    file = f"{wheel.info}/entry_points.txt"

    def finding(expected: str, found: str, fix: str, near: str = "") -> Finding:
        line = wheel.line_of(file, near) if near else None
        return Finding(check=CHECK, expected=expected, found=found, fix=fix, file=file, line=line)

    entries = [e for e in every.select(group=ENTRY_POINT_GROUP) if e.name in target.platforms]
    if not entries:
        yield finding(
            f"an entry point in the group {ENTRY_POINT_GROUP}",
            f"the wheel's groups are: {', '.join(sorted(every.groups)) or 'none'}",
            f'Add NAME = "your_package" under [project.entry-points."{ENTRY_POINT_GROUP}"]. '
            "For a library that is no platform, use `engine-conformance wheel`.",
        )
    installed = installed_platforms()
    for entry in entries:
        if entry.value.partition(":")[0].strip() not in wheel.modules:
            yield finding(
                "the entry point names a module of its own wheel",
                f"{entry.name} names {entry.value}, which {wheel.name} does not have",
                "Name the module that defines engine_platform.",
                entry.value,
            )
        owners = {
            canonicalize_name(e.dist.name) for e in installed.select(name=entry.name) if e.dist
        }
        if (others := sorted(owners - {wheel.name})) or len(
            every.select(name=entry.name, group=entry.group)
        ) > 1:
            yield finding(
                "a platform's name is claimed once",
                f"{entry.name} is also claimed by {', '.join(others) or wheel.name}",
                "Choose another name, or uninstall the other distribution.",
                entry.value,
            )
    copies = list(importlib.metadata.distributions(name=wheel.name, path=[str(wheel.root)]))
    if len(copies) > 1:
        yield finding(
            "one installed copy of the plugin's metadata",
            f"{wheel.root} has {' and '.join(sorted(c.version for c in copies))} of {wheel.name}",
            "Delete the stale .dist-info or .egg-info folder: it can hide the real entry point.",
        )
