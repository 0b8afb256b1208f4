"""Notices hardware whose plugin is not installed. What to look for is in hardware.toml."""

import re
import tomllib
from collections.abc import Container, Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from engine import sdk
from engine.contract import Host


@dataclass(frozen=True)
class MissingPlugin:
    name: str
    reason: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.reason}. Fix: {self.remedy}"


def missing_plugins(host: Host, installed: Container[str]) -> list[MissingPlugin]:
    return [
        MissingPlugin(
            name,
            f"{path} is an {kind['name']}, but {kind['distribution']} is not installed",
            str(install_line(name)),
        )
        for name, kind in _known().items()
        if name not in installed and "nodes" in kind and (path := _evidence(host, kind))
    ]


def install_line(platform: str) -> str | None:
    if (kind := _known().get(platform)) is None:
        return None
    # Each as a path: for a bare name, or a dependency that is left out, pip would ask an index.
    names = kind["distribution"], *kind.get("libraries", ())
    folders = " ".join(f"./plugins/{name}" for name in names)
    wheels = " ".join(f"dist/{name.replace('-', '_')}-*.whl" for name in ("core", *names))
    return f"pip install . {folders} (in a clone), or: pip install {wheels}"


def _known() -> dict[str, Any]:
    return tomllib.loads(files("engine.platforms").joinpath("hardware.toml").read_text("utf-8"))


def _evidence(host: Host, kind: Mapping[str, Any]) -> str | None:
    paths = [path for pattern in kind["nodes"] for path in host.glob(pattern)]
    paths += [
        device.path
        for device in sdk.pci_devices(host, kind["pci_vendor"])
        if re.fullmatch(kind["pci_ids"], device.id)
        and device.kind.startswith(kind.get("pci_class", ""))
    ]
    if "files" in kind:
        line = re.compile(f"^{kind['lines']}$", re.MULTILINE)
        paths += [path for path in host.glob(kind["files"]) if line.search(host.read(path) or "")]
    return paths[0] if paths else None
