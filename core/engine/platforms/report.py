"""What `engine doctor` finds, as plain data."""

import platform
import re
from dataclasses import asdict
from typing import Any

from engine.contract import Host
from engine.platforms.discovery import Plugin, installed_plugins, plugin_named
from engine.platforms.hardware import missing_plugins
from engine.platforms.imports import import_error, torch_remedy
from engine.platforms.probing import ProbedPlatform, probe_all, probe_one
from engine.platforms.selection import (
    Selection,
    Verdict,
    asked_for,
    best_of,
    selection_once_installed,
)
from engine.sdk._host_reading import container, torch_build

_PACKAGES = ("core", "torch", "transformers", "huggingface-hub", "numpy", "safetensors")
# Named one by one, since any other variable may hold a secret.
_SETTINGS = re.compile(
    r"ENGINE_(PLATFORM|CACHE_DIR)|HF_(HOME|HUB_OFFLINE)|OMP_NUM_THREADS|LD_LIBRARY_PATH"
    r"|TORCH_DEVICE_BACKEND_AUTOLOAD|SLURM_(JOB_ID|JOB_GPUS|STEP_GPUS|GPUS_ON_NODE)|PBS_JOBID"
    r"|[A-Z_]+_VISIBLE_(DEVICES|CORES)"
)


def report(
    host: Host, name: str | None, simulate: bool = False
) -> tuple[dict[str, Any], Selection | None]:
    """With the platform that a model can be planned for, which need not be ready yet."""
    name = asked_for(host, name, simulate)
    plugins = {name: plugin_named(name)} if name else installed_plugins()
    findings = (
        [probe_one(host, plugins[name], True)] if simulate else probe_all(host, plugins.values())
    )
    if torch_error := import_error(host, "torch", {}):
        remedy = torch_remedy(host, torch_error)
        findings = [f.unusable(torch_error, remedy) if f.ready else f for f in findings]
    verdict = _as_asked(findings[0]) if name else best_of(findings)
    missing = [] if name else missing_plugins(host, plugins)
    found = {
        "selected": verdict.chosen.name if verdict.chosen else None,
        "why": verdict.why,
        "platforms": [_row(finding, plugins[finding.name]) for finding in findings]
        + [
            {**asdict(plugin), "status": "not-installed", "devices": [], "versions": {}}
            for plugin in missing
        ],
        "host": {
            "system": platform.platform(),
            "root": str(host.root),
            "container": container(host),
            "user": host.uid,
            "groups": sorted(host.gids),
            "torch_build": torch_build(host),
            "torch_error": torch_error,
        },
        "versions": {"python": platform.python_version()}
        | {package: host.packages[package] for package in _PACKAGES if package in host.packages},
        "environment": {
            key: value for key, value in sorted(host.environ.items()) if _SETTINGS.fullmatch(key)
        },
    }
    return found, selection_once_installed(findings, named=bool(name))


def _as_asked(finding: ProbedPlatform) -> Verdict:
    if finding.ready:
        return Verdict(finding, "as asked for")
    return Verdict(None, f"{finding.name} was asked for, and cannot be used")


def _row(finding: ProbedPlatform, plugin: Plugin) -> dict[str, Any]:
    probe = finding.probe
    distributions = {
        entry.dist.name: entry.dist.version for entry in plugin.entry_points if entry.dist
    }
    return {
        "name": finding.name,
        "status": str(probe.status),
        "devices": [asdict(device) for device in probe.devices],
        "reason": probe.reason,
        "remedy": probe.remedy,
        "versions": distributions | {str(key): str(value) for key, value in probe.versions.items()},
    }
