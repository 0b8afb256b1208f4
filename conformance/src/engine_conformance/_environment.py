"""What the distributions that are installed beside the kit provide."""

import importlib.metadata
import json
from importlib.metadata import Distribution
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def installed(name: str) -> Distribution | None:
    return next(iter(importlib.metadata.distributions(name=name)), None)


def editable_source(distribution: Distribution) -> Path | None:
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if not origin.get("dir_info", {}).get("editable"):
        return None
    return Path(url2pathname(urlparse(origin["url"]).path), origin.get("subdirectory", ""))


def added_paths(distribution: Distribution) -> list[Path]:
    """The folders that its `.pth` files put on the path, as an editable install's do."""
    return [
        Path(line)
        for file in distribution.files or ()
        if file.suffix == ".pth"
        for line in file.read_text().splitlines()
        if line.startswith("/")
    ]


def top_level_modules(name: str) -> set[str]:
    """What a distribution provides. For one that is not installed, its name is the best guess."""
    names = {canonicalize_name(name).replace("-", "_")}
    if distribution := installed(name):
        names.update((distribution.read_text("top_level.txt") or "").split())
        record = (distribution.read_text("RECORD") or "").splitlines()
        names.update(line.partition("/")[0].partition(".")[0] for line in record)
        if editable_source(distribution):
            names.update(p.stem for folder in added_paths(distribution) for p in folder.glob("*"))
    return names


def requirements(distribution: Distribution, extra: str = "") -> list[Requirement]:
    """Those that apply here, with that extra."""
    every = map(Requirement, distribution.requires or ())
    return [r for r in every if r.marker is None or r.marker.evaluate({"extra": extra})]


def needed_by(distribution: Distribution) -> dict[str, Distribution]:
    """The installed distributions that it needs, directly or not."""
    found: dict[str, Distribution] = {}
    pending = [distribution]
    while pending:
        for requirement in requirements(pending.pop()):
            name = canonicalize_name(requirement.name)
            if name not in found and (needed := installed(name)):
                found[name] = needed
                pending.append(needed)
    return found
