"""Loads platforms from their entry points, each on its own."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import importlib_metadata
import pluggy
from importlib_metadata import EntryPoint
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from engine._errors import PlatformError
from engine.contract import Feature, PlatformInterface
from engine.platforms.features import known_features
from engine.platforms.hardware import install_line
from engine.platforms.installed import entry_points

ENTRY_POINT_GROUP = "engine.plugins.v1"
_hookspec = pluggy.HookspecMarker("engine")


class _Hooks:
    @_hookspec(firstresult=True)
    def engine_platform(self) -> PlatformInterface | None:
        """The plugin's platform."""


class BrokenPlugin(PlatformError):
    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason, remedy)
        self.reason, self.remedy = reason, remedy

    def __str__(self) -> str:
        return f"{self.reason}. Fix: {self.remedy}"


@dataclass(frozen=True)
class Plugin:
    """A platform's name, and the entry points that claim it. Nothing is imported until `load`."""

    name: str
    entry_points: tuple[EntryPoint, ...]

    def load(self) -> PlatformInterface:
        if len(self.entry_points) > 1:
            raise BrokenPlugin(
                f"{' and '.join(map(_origin, self.entry_points))} each provide {self.name}",
                "pip uninstall all but one of them",
            )
        self._check_core_version()
        manager = pluggy.PluginManager("engine")
        manager.add_hookspecs(_Hooks)
        try:
            manager.register(self.entry_points[0].load(), name=self.name)
            platform = manager.hook.engine_platform()
        except (Exception, SystemExit) as error:
            raise self.broken(f"failed to load: {type(error).__name__}: {error}") from error
        if not isinstance(platform, PlatformInterface):
            raise self.broken("has no `engine_platform` hook that returns a PlatformInterface")
        return platform

    def known_features(self) -> frozenset[Feature]:
        """Those that it may declare. Without a requirement on core, that is all of them."""
        core_range = self._core_range()
        return frozenset(Feature) if core_range is None else known_features(core_range)

    def broken(self, problem: str) -> BrokenPlugin:
        entry_point = self.entry_points[0]
        name = _distribution(entry_point).name
        # Not `pip install NAME`: a stranger may hold the name on an index.
        reinstall = install_line(self.name) or f"install {name} again from where it came"
        return BrokenPlugin(
            f"{_origin(entry_point)} {problem}",
            f"pip uninstall {name}; to keep it, get a release that suits this core: {reinstall}",
        )

    def _check_core_version(self) -> None:
        version = importlib_metadata.version("core")
        core_range = self._core_range()
        if core_range is not None and not core_range.contains(version, prereleases=True):
            raise self.broken(f"needs core{core_range}, but core {version} is installed")

    def _core_range(self) -> SpecifierSet | None:
        ranges = [
            str(wanted.specifier)
            for wanted in map(Requirement, _distribution(self.entry_points[0]).requires or ())
            if canonicalize_name(wanted.name) == "core"
            and (wanted.marker is None or wanted.marker.evaluate({"extra": ""}))
        ]
        return SpecifierSet(",".join(ranges)) if ranges else None


def installed_plugins() -> dict[str, Plugin]:
    claims = defaultdict(list)
    for entry_point in entry_points(ENTRY_POINT_GROUP):
        claims[entry_point.name].append(entry_point)
    return {name: Plugin(name, tuple(claims[name])) for name in sorted(claims)}


def plugin_named(name: str) -> Plugin:
    plugins = installed_plugins()
    if name not in plugins:
        raise PlatformError(
            f"No platform named {name!r} is installed. Use one of: {', '.join(plugins)}; "
            f"or {install_line(name) or 'install its plugin'}."
        )
    return plugins[name]


def _distribution(entry_point: EntryPoint) -> Any:
    assert entry_point.dist is not None, "entry_points() sets it"
    return entry_point.dist


def _origin(entry_point: EntryPoint) -> str:
    distribution = _distribution(entry_point)
    return f"{distribution.name} {distribution.version} (in {distribution.locate_file('')})"
