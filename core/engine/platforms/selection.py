"""Chooses the platform to run on, or says why none will do."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine._errors import ConfigError, PlatformError
from engine.contract import Host, PlatformInterface, Probe, Status
from engine.platforms.discovery import installed_plugins, plugin_named
from engine.platforms.hardware import missing_plugins
from engine.platforms.survey import Finding, examine, survey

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


@dataclass(frozen=True)
class Verdict:
    chosen: Finding | None
    why: str
    """One line."""


def select_platform(host: Host, name: str | None = None, simulate: bool = False) -> Selection:
    if name := asked_for(host, name):
        chosen = _named(host, name, simulate)
    elif simulate:
        raise ConfigError("--simulate needs --platform NAME, to say what is to be simulated.")
    else:
        chosen = _automatic(host)
    assert chosen.platform is not None, "it is ready"
    return Selection(chosen.name, chosen.platform, chosen.probe)


def asked_for(host: Host, name: str | None) -> str:
    return (name or host.environ.get("ENGINE_PLATFORM", "")).strip()


def best_of(findings: Sequence[Finding]) -> Verdict:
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
    best = max(accelerators or ready, key=lambda f: (f.probe.priority, len(f.probe.devices)))
    why = f"the best of those that are ready ({', '.join(finding.name for finding in ready)})"
    if len(accelerators) > 1 or stuck:
        why += "; --platform NAME chooses another"
    return Verdict(best, why)


def _named(host: Host, name: str, simulate: bool) -> Finding:
    plugin = plugin_named(name)
    finding = examine(host, plugin, simulate) if simulate else survey(host, [plugin])[0]
    if not finding.ready:
        instead = "\nTo run without it, give --platform cpu." if finding.accelerator else ""
        raise PlatformError(f"{finding}{instead}")
    if simulate:
        logger.warning("SIMULATION: %s runs WITHOUT its device, on this CPU, slowly.", name)
    else:
        logger.info("Platform: %s, as asked for.", name)
    return finding


def _automatic(host: Host) -> Finding:
    plugins = installed_plugins()
    findings = survey(host, plugins.values())
    verdict = best_of(findings)
    troubles = [*filter(_in_trouble, findings), *missing_plugins(host, plugins)]
    if verdict.chosen is None:
        lines = [f"No platform was selected: {verdict.why}.", *map(str, troubles)]
        raise PlatformError("\n".join([*lines, "`engine doctor` shows every platform."]))
    for trouble in troubles:
        logger.warning("%s", trouble)
    logger.info("Platform: %s, %s.", verdict.chosen.name, verdict.why)
    return verdict.chosen


def _in_trouble(finding: Finding) -> bool:
    return finding.probe.status in (Status.UNUSABLE, Status.BROKEN)
