"""Probes the installed platforms, so that no plugin can stop or stall the others."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import TypeVar

from engine._errors import PlatformError
from engine.contract import Feature, Host, PlatformInterface, Probe, Status, SupportsSimulation
from engine.platforms.allocation import with_allocation_first
from engine.platforms.discovery import BrokenPlugin, Plugin
from engine.platforms.imports import import_error

_SECONDS = 15.0
_T = TypeVar("_T")


@dataclass(frozen=True)
class ProbedPlatform:
    name: str
    platform: PlatformInterface | None
    """None if the plugin did not load."""
    probe: Probe
    known_features: frozenset[Feature] = frozenset()

    @property
    def ready(self) -> bool:
        return self.probe.status is Status.READY

    @property
    def accelerator(self) -> bool:
        """A plugin that did not load cannot say, so it counts as one."""
        return self.platform is None or self.platform.accelerator

    @property
    def automatic(self) -> bool:
        """Whether it takes part in automatic selection."""
        return self.probe.priority >= 0

    def unusable(self, reason: str, remedy: str) -> "ProbedPlatform":
        """For a platform that was ready but for its software."""
        changed = replace(self.probe, status=Status.UNUSABLE, reason=reason, remedy=remedy)
        changed = replace(changed, devices=(), known_devices=self.probe.devices, reachable=True)
        return replace(self, probe=changed)

    def once_installed(self) -> "ProbedPlatform":
        """A ready copy, if only its software is missing."""
        probe = self.probe
        if probe.status is not Status.UNUSABLE or not probe.known_devices:
            return self
        return replace(self, probe=replace(probe, status=Status.READY, devices=probe.known_devices))

    def __str__(self) -> str:
        state = "is broken" if self.probe.status is Status.BROKEN else "cannot be used"
        return f"The platform {self.name} {state}: {self.probe.reason}.\n  Fix: {self.probe.remedy}"


def probe_all(host: Host, plugins: Iterable[Plugin]) -> list[ProbedPlatform]:
    platforms = [probe_one(host, plugin) for plugin in plugins]
    # If one vendor's hardware is present, the job's allocation is not why another's is absent.
    present = (Status.READY, Status.UNUSABLE)
    hardware = any(p.automatic and p.accelerator and p.probe.status in present for p in platforms)
    return [
        replace(probed, probe=with_allocation_first(host, probed.probe))
        if probed.accelerator and not (hardware and probed.probe.status is Status.ABSENT)
        else probed
        for probed in platforms
    ]


def probe_one(host: Host, plugin: Plugin, simulate: bool = False) -> ProbedPlatform:
    platform = None
    try:
        platform = _with_timeout(plugin, "load", plugin.load)
        method = platform.probe
        if simulate:
            if not isinstance(platform, SupportsSimulation):
                raise PlatformError(
                    f"The platform {plugin.name} has no simulation. Drop --simulate."
                )
            method = platform.probe_simulation
        probe = _with_timeout(plugin, "probe", lambda: method(host))
        if not isinstance(probe, Probe) or not isinstance(probe.status, Status):
            raise plugin.broken(f"answered its probe with {probe!r}, not a Probe with a Status")
        if not isinstance(probe.priority, int):
            raise plugin.broken(f"has the priority {probe.priority!r}, not an integer")
        if probe.status is Status.READY and not probe.devices:
            raise plugin.broken("says that it is ready, but names no device")
    except BrokenPlugin as error:
        broken = Probe(status=Status.BROKEN, reason=error.reason, remedy=error.remedy)
        return ProbedPlatform(plugin.name, platform, broken)
    probed = ProbedPlatform(plugin.name, platform, probe, plugin.known_features())
    for module, remedy in probe.imports.items() if probed.ready else ():
        if failure := import_error(host, module, probe.import_environ):
            return probed.unusable(failure, remedy)
    return probed


def _with_timeout(plugin: Plugin, verb: str, call: Callable[[], _T]) -> _T:
    """A call that hangs is left behind on its thread, which does not keep the process alive."""
    outcome: Future[_T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=f"engine-{verb}-{plugin.name}", daemon=True).start()
    if not wait([outcome], _SECONDS).done:
        raise plugin.broken(f"timed out: it did not {verb} within {_SECONDS:g} s")
    if (error := outcome.exception()) and not isinstance(error, BrokenPlugin):
        raise plugin.broken(f"failed to {verb}: {type(error).__name__}: {error}") from error
    return outcome.result()
