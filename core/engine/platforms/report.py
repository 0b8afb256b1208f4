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
    Decision,
    Selection,
    asked_for,
    best_of,
    selection_once_installed,
)
from engine.sdk._host_info import container, torch_build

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
    platforms = (
        [probe_one(host, plugins[name], True)] if simulate else probe_all(host, plugins.values())
    )
    if torch_error := import_error(host, "torch", {}):
        remedy = torch_remedy(host, torch_error)
        platforms = [p.unusable(torch_error, remedy) if p.ready else p for p in platforms]
    decision = _named_decision(platforms[0]) if name else best_of(platforms)
    missing = [] if name else missing_plugins(host, plugins)
    found = {
        "selected": decision.chosen.name if decision.chosen else None,
        "why": decision.why,
        "platforms": [_row(probed, plugins[probed.name]) for probed in platforms]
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
    return found, selection_once_installed(platforms, named=bool(name))


def _named_decision(probed: ProbedPlatform) -> Decision:
    if probed.ready:
        return Decision(probed, "as asked for")
    return Decision(None, f"{probed.name} was asked for, and cannot be used")


def _row(probed: ProbedPlatform, plugin: Plugin) -> dict[str, Any]:
    probe = probed.probe
    distributions = {
        entry.dist.name: entry.dist.version for entry in plugin.entry_points if entry.dist
    }
    return {
        "name": probed.name,
        "status": str(probe.status),
        "devices": [asdict(device) for device in probe.devices],
        "reason": probe.reason,
        "remedy": probe.remedy,
        "versions": distributions | {str(key): str(value) for key, value in probe.versions.items()},
    }
