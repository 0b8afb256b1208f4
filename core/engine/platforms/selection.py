"""Chooses the platform to run on, or says why none will do."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine._errors import ConfigError, PlatformError
from engine.contract import Host, PlatformInterface, Probe, Status
from engine.platforms.discovery import installed_plugins, plugin_named
from engine.platforms.hardware import missing_plugins
from engine.platforms.probing import ProbedPlatform, probe_all, probe_one

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    name: str
    platform: PlatformInterface
    probe: Probe
    alternatives: tuple["Selection", ...] = ()
    """If it is a CPU platform that nobody named: the other ones that are ready, best first."""
    automatic: bool = False
    """Nobody named it."""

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
class Verdict:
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


def best_of(findings: Sequence[ProbedPlatform]) -> Verdict:
    findings = [finding for finding in findings if finding.automatic]
    ready = [finding for finding in findings if finding.ready]
    stuck = [f.name for f in findings if f.accelerator and _in_trouble(f)]
    if not ready:
        return Verdict(None, "no platform that runs without being named is ready")
    accelerators = [finding for finding in ready if finding.accelerator]
    if stuck and not accelerators:
        return Verdict(
            None,
            f"{', '.join(stuck)} cannot be used, and the engine does not drop to the CPU by "
            "itself. To run there all the same, give --platform cpu",
        )
    best = max(accelerators or ready, key=_merit)
    why = f"the best of those that are ready ({', '.join(finding.name for finding in ready)})"
    if len(accelerators) > 1 or stuck:
        why += "; --platform NAME chooses another"
    return Verdict(best, why)


def selection_once_installed(findings: Sequence[ProbedPlatform], named: bool) -> Selection | None:
    """What would be selected, if the software that is missing for known devices were there."""
    installed = [finding.once_installed() for finding in findings]
    if named:
        return _selection(installed[0]) if installed[0].ready else None
    for candidates in (findings, installed):
        if chosen := best_of(candidates).chosen:
            return _with_alternatives(chosen, candidates)
    return None


def _named(host: Host, name: str, simulate: bool) -> ProbedPlatform:
    plugin = plugin_named(name)
    finding = probe_one(host, plugin, simulate) if simulate else probe_all(host, [plugin])[0]
    if not finding.ready:
        instead = "\nTo run without it, give --platform cpu." if finding.accelerator else ""
        raise PlatformError(f"{finding}{instead}")
    if simulate:
        logger.warning("SIMULATION: %s runs WITHOUT its device, on this CPU, slowly.", name)
    else:
        logger.info("Platform: %s, as asked for.", name)
    return finding


def _automatic(host: Host) -> Selection:
    plugins = installed_plugins()
    findings = probe_all(host, plugins.values())
    verdict = best_of(findings)
    troubles = [*filter(_in_trouble, findings), *missing_plugins(host, plugins)]
    if verdict.chosen is None:
        lines = [f"No platform was selected: {verdict.why}.", *map(str, troubles)]
        raise PlatformError("\n".join([*lines, "`engine doctor` shows every platform."]))
    for trouble in troubles:
        logger.warning("%s", trouble)
    logger.info("Platform: %s, %s.", verdict.chosen.name, verdict.why)
    return _with_alternatives(verdict.chosen, findings)


def _with_alternatives(chosen: ProbedPlatform, findings: Sequence[ProbedPlatform]) -> Selection:
    others = [f for f in findings if f.automatic and f.ready and f is not chosen]
    others = [] if chosen.accelerator else sorted(others, key=_merit, reverse=True)
    alternatives = tuple(replace(_selection(other), automatic=True) for other in others)
    return replace(_selection(chosen), alternatives=alternatives, automatic=True)


def _selection(chosen: ProbedPlatform) -> Selection:
    assert chosen.platform is not None, "it is ready"
    return Selection(chosen.name, chosen.platform, chosen.probe)


def _merit(finding: ProbedPlatform) -> tuple[int, int]:
    return finding.probe.priority, len(finding.probe.devices)


def _in_trouble(finding: ProbedPlatform) -> bool:
    return finding.probe.status in (Status.UNUSABLE, Status.BROKEN)
