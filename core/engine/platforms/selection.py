"""Chooses the platform to run on, or says why none will do."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine._errors import ConfigError, PlatformError
from engine.contract import (
    Capabilities,
    Config,
    Feature,
    Host,
    ModelSpec,
    PlatformInterface,
    Probe,
    Status,
)
from engine.platforms.discovery import installed_plugins, plugin_named
from engine.platforms.features import without_unknown_features
from engine.platforms.hardware import missing_plugins
from engine.platforms.probing import ProbedPlatform, probe_all, probe_one

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    name: str
    platform: PlatformInterface
    probe: Probe
    alternatives: tuple["Selection", ...] = ()
    """For an automatically selected CPU platform: the other ready ones, best first."""
    automatic: bool = False
    """It was selected automatically, not by name."""
    known_features: frozenset[Feature] = frozenset(Feature)
    """As `Plugin.known_features`."""

    def capabilities(self, model: ModelSpec, config: Config) -> Capabilities:
        """The platform's, without the features that are newer than its plugin."""
        declared = self.platform.capabilities(self.probe, model, config)
        return without_unknown_features(self.name, declared, self.known_features)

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


@dataclass(frozen=True)
class Decision:
    chosen: ProbedPlatform | None
    why: str
    """One line."""


def select_platform(host: Host, name: str | None = None, simulate: bool = False) -> Selection:
    if name := asked_for(host, name, simulate):
        return _selection(_named(host, name, simulate))
    return _automatic(host)


def asked_for(host: Host, name: str | None, simulate: bool) -> str:
    name = (name or host.environ.get("ENGINE_PLATFORM", "")).strip()
    if simulate and not name:
        raise ConfigError("--simulate needs --platform NAME, to say what is to be simulated.")
    return name


def best_of(platforms: Sequence[ProbedPlatform]) -> Decision:
    platforms = [probed for probed in platforms if probed.automatic]
    ready = [probed for probed in platforms if probed.ready]
    blocked = [p.name for p in platforms if p.accelerator and _has_problem(p)]
    if not ready:
        return Decision(None, "no platform that runs without being named is ready")
    accelerators = [probed for probed in ready if probed.accelerator]
    if blocked and not accelerators:
        return Decision(
            None,
            f"{', '.join(blocked)} cannot be used, and the engine does not fall back to the CPU "
            "by itself. To run there anyway, give --platform cpu",
        )
    best = max(accelerators or ready, key=_preference)
    why = f"the best of those that are ready ({', '.join(probed.name for probed in ready)})"
    if len(accelerators) > 1 or blocked:
        why += "; --platform NAME chooses another"
    return Decision(best, why)


def selection_once_installed(platforms: Sequence[ProbedPlatform], named: bool) -> Selection | None:
    """What would be selected, if the software that is missing for known devices were there."""
    installed = [probed.once_installed() for probed in platforms]
    if named:
        return _selection(installed[0]) if installed[0].ready else None
    for candidates in (platforms, installed):
        if chosen := best_of(candidates).chosen:
            return _with_alternatives(chosen, candidates)
    return None


def _named(host: Host, name: str, simulate: bool) -> ProbedPlatform:
    plugin = plugin_named(name)
    probed = probe_one(host, plugin, simulate) if simulate else probe_all(host, [plugin])[0]
    if not probed.ready:
        instead = "\nTo run without it, give --platform cpu." if probed.accelerator else ""
        raise PlatformError(f"{probed}{instead}")
    if simulate:
        logger.warning("SIMULATION: %s runs WITHOUT its device, on this CPU, slowly.", name)
    else:
        logger.info("Platform: %s, as asked for.", name)
    return probed


def _automatic(host: Host) -> Selection:
    plugins = installed_plugins()
    platforms = probe_all(host, plugins.values())
    decision = best_of(platforms)
    problems = [*filter(_has_problem, platforms), *missing_plugins(host, plugins)]
    if decision.chosen is None:
        lines = [f"No platform was selected: {decision.why}.", *map(str, problems)]
        raise PlatformError("\n".join([*lines, "`engine doctor` shows every platform."]))
    for problem in problems:
        logger.warning("%s", problem)
    logger.info("Platform: %s, %s.", decision.chosen.name, decision.why)
    return _with_alternatives(decision.chosen, platforms)


def _with_alternatives(chosen: ProbedPlatform, platforms: Sequence[ProbedPlatform]) -> Selection:
    others = [p for p in platforms if p.automatic and p.ready and p is not chosen]
    others = [] if chosen.accelerator else sorted(others, key=_preference, reverse=True)
    alternatives = tuple(replace(_selection(other), automatic=True) for other in others)
    return replace(_selection(chosen), alternatives=alternatives, automatic=True)


def _selection(chosen: ProbedPlatform) -> Selection:
    assert chosen.platform is not None, "it is ready"
    return Selection(
        chosen.name, chosen.platform, chosen.probe, known_features=chosen.known_features
    )


def _preference(probed: ProbedPlatform) -> tuple[int, int]:
    return probed.probe.priority, len(probed.probe.devices)


def _has_problem(probed: ProbedPlatform) -> bool:
    return probed.probe.status in (Status.UNUSABLE, Status.BROKEN)
