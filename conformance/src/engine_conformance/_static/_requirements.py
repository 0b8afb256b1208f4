"""What the plugin declares that it needs, against core's needs and its own imports."""

import platform
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import distribution

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from engine_conformance._environment import installed, requirements, top_level_modules
from engine_conformance._results import Finding
from engine_conformance._static._source import Source
from engine_conformance._wheel import Wheel, within

SKEW = "static.version-skew"
DEPENDENCY = "static.dependency"


def malformed(wheel: Wheel) -> Iterator[Finding]:
    for text in wheel.distribution.requires or ():
        try:
            Requirement(text)
        except ValueError as error:
            yield _finding(wheel, DEPENDENCY, text, "a requirement", str(error), "Correct it.")
    for text in _field(wheel, "Requires-Python"):
        try:
            SpecifierSet(text)
        except ValueError as error:
            yield _finding(wheel, SKEW, text, "a range of Pythons", str(error), "Correct it.")


def refused_by_core(wheel: Wheel) -> Iterator[Finding]:
    """A plugin with one of these findings is not imported, here as in the engine."""
    version = distribution("core").version
    for wanted in _on_core(wheel):
        if not wanted.specifier.contains(version, prereleases=True):
            yield _finding(
                wheel,
                SKEW,
                "core",
                f"a range that has the installed core, {version}",
                f"the plugin requires {wanted}",
                "Widen the range, or check the plugin with a core that is in it.",
            )
    python = SpecifierSet(",".join(_field(wheel, "Requires-Python")))
    if not python.contains(platform.python_version().rstrip("+"), prereleases=True):
        yield _finding(
            wheel,
            SKEW,
            "Requires-Python",
            f"a range that has this Python, {platform.python_version()}",
            f"the plugin requires Python {python}",
            "Widen requires-python, or check the plugin with a Python that is in it.",
        )


def invalid_ranges(wheel: Wheel) -> Iterator[Finding]:
    core = distribution("core")
    version = Version(core.version)
    advice = f'Declare "core>={version.major}.{version.minor},<{version.major + 1}".'
    expected = "a range of core's releases, within one major version"
    if wheel.name != "core" and not _on_core(wheel):
        yield _finding(wheel, SKEW, "Name", expected, "core is not among the requirements", advice)
    for wanted in _on_core(wheel):
        exact = any(s.operator in ("==", "===") and "*" not in s.version for s in wanted.specifier)
        outside = [f"{version.major - 1}.99", f"{version.major + 1}.0"]
        if wanted.url or exact:
            yield _finding(wheel, SKEW, "core", expected, f"{wanted} is one build only", advice)
        elif admitted := list(wanted.specifier.filter(outside)):
            yield _finding(wheel, SKEW, "core", expected, f"{wanted} admits {admitted[0]}", advice)

    for extra in ["", *_field(wheel, "Provides-Extra")]:
        ranges: dict[str, list[Requirement]] = {}
        for wanted in [*requirements(core), *requirements(wheel.distribution, extra)]:
            ranges.setdefault(canonicalize_name(wanted.name), []).append(wanted)
        for group in ranges.values():
            if SpecifierSet(",".join(str(r.specifier) for r in group)).is_unsatisfiable():
                yield _finding(
                    wheel,
                    SKEW,
                    group[-1].name,
                    "requirements that can be met together with core's",
                    f"no release meets {' and '.join(map(str, group))}",
                    "Widen the plugin's range.",
                )


def low_floors(wheel: Wheel) -> Iterator[Finding]:
    """Such a floor promises users a torch or a Python that core cannot be installed with."""
    core = distribution("core")
    torch = [r.specifier for r in requirements(core) if canonicalize_name(r.name) == "torch"]
    python = SpecifierSet(core.metadata["Requires-Python"])
    ranges = [
        ("Requires-Python", "Python", SpecifierSet(text), python)
        for text in _field(wheel, "Requires-Python")
    ]
    for extra in ["", *_field(wheel, "Provides-Extra")]:
        every = requirements(wheel.distribution, extra)
        own = [str(r.specifier) for r in every if canonicalize_name(r.name) == "torch"]
        ranges += [("torch", "torch", SpecifierSet(",".join(own)), wanted) for wanted in torch]
    for near, name, declared, wanted in dict.fromkeys(ranges):
        floor, least = _floor(declared), _floor(wanted)
        # `invalid_ranges` and `refused_by_core` report a range that lies wholly below.
        if floor and least and floor < least and not (declared & wanted).is_unsatisfiable():
            yield _finding(
                wheel,
                SKEW,
                near,
                f"a floor on {name} of at least core's, {least}",
                f"{name}{declared} admits {floor}, on which core does not run",
                f"Raise the floor to {least}.",
            )


def _floor(versions: SpecifierSet) -> Version | None:
    """The release at which the range begins. A floor of `2.9.0rc1` counts as 2.9.0."""
    bounds = [s.version for s in versions if s.operator in (">=", ">", "~=", "==")]
    return max((Version(Version(b.removesuffix(".*")).base_version) for b in bounds), default=None)


def unmet(wheel: Wheel, system: Sequence[str]) -> Iterator[Finding]:
    for wanted in requirements(wheel.distribution):
        if canonicalize_name(wanted.name) == "core" or top_level_modules(wanted.name) & {*system}:
            continue
        present = installed(wanted.name)
        if present is None or not wanted.specifier.contains(present.version, prereleases=True):
            yield _finding(
                wheel,
                DEPENDENCY,
                wanted.name,
                f"{wanted} is installed where the plugin is checked",
                f"{wanted.name} {present.version if present else 'is not installed'}",
                "Install it. If it is the vendor's SDK, list its module under system-modules.",
            )


def undeclared(
    wheel: Wheel, sources: Mapping[str, Source], system: Sequence[str]
) -> Iterator[Finding]:
    provided = {"engine", "__main__", *sys.stdlib_module_names, *required_modules(wheel)}
    for source in sources.values():
        for item in source.imports:
            top = item.module.partition(".")[0]
            if top in provided or wheel.owns(item.dotted) or within(item.dotted, *system):
                continue
            if not source.only_for_typing(item.node):
                yield source.finding(
                    item.node,
                    DEPENDENCY,
                    expected="each import comes from the wheel, a requirement or the system",
                    found=f"nothing that the plugin declares provides {top}",
                    fix="Add its distribution to the dependencies or to an extra. If the vendor's "
                    "SDK provides it, list it under system-modules in conformance.toml.",
                )


def required_modules(wheel: Wheel) -> set[str]:
    """The modules of the requirements, those of extras included."""
    names = {Requirement(text).name for text in wheel.distribution.requires or ()}
    return {module for name in names for module in top_level_modules(name)}


def core_range(wheel: Wheel) -> SpecifierSet | None:
    """None if the wheel does not require core."""
    ranges = [str(wanted.specifier) for wanted in _on_core(wheel)]
    return SpecifierSet(",".join(ranges)) if ranges else None


def _on_core(wheel: Wheel) -> list[Requirement]:
    return [r for r in requirements(wheel.distribution) if canonicalize_name(r.name) == "core"]


def _field(wheel: Wheel, name: str) -> list[str]:
    return wheel.distribution.metadata.get_all(name) or []


def _finding(wheel: Wheel, check: str, near: str, expected: str, found: str, fix: str) -> Finding:
    file = wheel.metadata_file
    line = wheel.line_of(file, f"Requires-Dist: {near}") or wheel.line_of(file, near)
    return Finding(check=check, expected=expected, found=found, fix=fix, file=file, line=line)
