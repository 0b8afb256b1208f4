"""Chooses the platform to run on, or says why none will do."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine._errors import ConfigError, PlatformError
from engine.contract import Host, PlatformInterface, Probe, Status, SupportsSimulation
from engine.platforms.discovery import BrokenPlugin, Plugin, installed_plugins, plugin_named

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    name: str
    platform: PlatformInterface
    probe: Probe

    def checked_options(self, given: Mapping[str, Any]) -> dict[str, str]:
        """A value for each option that the platform declares."""
        declared = self.platform.options
        options = {key: option.default for key, option in declared.items()}
        for key, value in given.items():
            if key not in declared:
                known = "; ".join(f"{name} ({option.help})" for name, option in declared.items())
                raise ConfigError(
                    f"The platform {self.name} has no option {key!r}. It has: {known or 'none'}."
                )
            options[key] = str(value).lower() if isinstance(value, bool) else str(value)
            if (choices := declared[key].choices) and options[key] not in choices:
                raise ConfigError(
                    f"--platform-option {key} must be one of {', '.join(choices)}, not {value!r}."
                )
        return options


def select_platform(host: Host, name: str | None = None, simulate: bool = False) -> Selection:
    name = name or host.environ.get("ENGINE_PLATFORM")
    if name:
        selection = _probed(plugin_named(name), host, simulate)
        if selection.probe.status is not Status.READY:
            raise PlatformError(_trouble(selection))
        if simulate:
            logger.warning("SIMULATION: %s runs WITHOUT its device, on this CPU, slowly.", name)
        else:
            logger.info("Platform: %s, as asked for.", name)
        return selection
    if simulate:
        raise ConfigError("--simulate needs --platform NAME, to say what is to be simulated.")
    return _best_ready(host)


def _best_ready(host: Host) -> Selection:
    ready, troubles = [], []
    for plugin in installed_plugins().values():
        try:
            selection = _probed(plugin, host, simulate=False)
        except BrokenPlugin as error:
            logger.warning("The platform %s is broken: %s", plugin.name, error)
            troubles.append(str(error))
            continue
        if selection.probe.status is Status.READY:
            ready.append(selection)
        else:
            troubles.append(_trouble(selection))
    if not ready:
        raise PlatformError("\n".join(["No platform is ready.", *troubles]))
    best = max(ready, key=lambda selection: selection.probe.priority)
    names = ", ".join(selection.name for selection in ready)
    logger.info("Platform: %s, the best of those that are ready (%s).", best.name, names)
    return best


def _probed(plugin: Plugin, host: Host, simulate: bool) -> Selection:
    platform = plugin.load()
    probe = platform.probe
    if simulate:
        if not isinstance(platform, SupportsSimulation):
            raise PlatformError(f"The platform {plugin.name} has no simulation. Drop --simulate.")
        probe = platform.probe_simulation
    try:
        return Selection(plugin.name, platform, probe(host))
    except Exception as error:
        raise plugin.broken(f"failed to probe: {type(error).__name__}: {error}") from error


def _trouble(selection: Selection) -> str:
    probe = selection.probe
    return f"The platform {selection.name} cannot be used: {probe.reason}. Fix: {probe.remedy}"
