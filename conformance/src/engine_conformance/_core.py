"""All that the kit takes from core's private code.

A plugin must be loaded and selected, and its records packed, just as core does it. That is why a
release of the kit goes with one release of core.
"""

from collections.abc import Mapping
from pathlib import Path

import importlib_metadata

from engine import ConfigError, PlatformError
from engine.contract import PlatformInterface
from engine.platforms.discovery import Plugin, plugin_named
from engine.platforms.features import known_features as known_features
from engine.platforms.features import without_unknown_features as without_unknown_features
from engine.platforms.host import this_host as this_host
from engine.platforms.installed import entry_points
from engine.platforms.selection import Selection, select_platform
from engine.runtime.executors.messages import pack as pack
from engine.runtime.memory.counting import plain_estimate as plain_estimate
from engine_conformance._results import TierUnavailable, UsageError
from engine_conformance._wheel import ENTRY_POINT_GROUP


def installed_platforms() -> importlib_metadata.EntryPoints:
    return importlib_metadata.EntryPoints(entry_points(ENTRY_POINT_GROUP))


def load_installed(name: str) -> PlatformInterface:
    return plugin_named(name).load()


def load_from(dist_info: Path, name: str) -> PlatformInterface:
    """Raises the plugin's own error: core's advice to users is of no use to its author."""
    entries = importlib_metadata.PathDistribution(dist_info).entry_points
    try:
        return Plugin(name, (entries.select(group=ENTRY_POINT_GROUP)[name],)).load()
    except PlatformError as error:
        cause = error.__cause__ or TypeError("no engine_platform hook returns a PlatformInterface")
    raise cause


def select(
    name: str, simulate: bool, options: Mapping[str, str]
) -> tuple[Selection, Mapping[str, str]]:
    """Core's selection, and the options with their defaults filled in."""
    try:
        selection = select_platform(this_host(), name, simulate)
        return selection, selection.checked_options(options)
    except PlatformError as error:
        raise TierUnavailable(str(error).partition("\nTo run without")[0]) from error
    except ConfigError as error:
        raise UsageError(str(error)) from error
