"""From what the user names to a built wheel, installed away from its sources."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from engine_conformance._building import build_wheel
from engine_conformance._core import installed_platforms
from engine_conformance._environment import added_paths, editable_source, installed
from engine_conformance._results import Installed, UsageError
from engine_conformance._wheel import ENTRY_POINT_GROUP, Wheel, unpack

# An editable install of the plugin would supply what its wheel lacks. As `sitecustomize`, this
# hides it from every process, the engine's own workers included.
_HIDE_SOURCES = """\
import sys

sys.path[:] = [path for path in sys.path if path not in {paths!r}]
sys.meta_path[:] = [f for f in sys.meta_path if getattr(f, "__module__", "") not in {finders!r}]
sys.path_hooks[:] = [h for h in sys.path_hooks if getattr(h, "__module__", "") not in {finders!r}]
"""


@dataclass(frozen=True, kw_only=True)
class Target:
    wheel: Wheel
    source: Path | None
    platforms: tuple[str, ...]
    scratch: Path

    def installed(self, platform: str) -> Installed:
        site = self.wheel.root if self.wheel.root.is_relative_to(self.scratch) else None
        paths = [Path(p).resolve() for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
        if self.source:
            paths = [path for path in paths if not path.is_relative_to(self.source)]
        if site:
            paths = [self._hiding_folder(), site, *paths]
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
        for setting in "ENGINE_PLATFORM", "VLLM_API_KEY":
            env.pop(setting, None)
        cwd = self.scratch / "empty"
        cwd.mkdir(exist_ok=True)
        return Installed(platform=platform, env=env, cwd=cwd, site=site)

    def _hiding_folder(self) -> Path:
        folder = self.scratch / "hiding"
        folder.mkdir(exist_ok=True)
        if (other := installed(self.wheel.name)) and editable_source(other):
            paths = [str(path) for path in added_paths(other)]
            finders = [file.stem for file in other.files or () if file.suffix == ".py"]
            code = _HIDE_SOURCES.format(paths=paths, finders=finders)
            (folder / "sitecustomize.py").write_text(code, "utf-8")
        return folder


@contextmanager
def open_target(text: str) -> Iterator[Target]:
    """Raises `BuildFailed` if it is a folder that does not build."""
    with TemporaryDirectory(prefix="engine-conformance-") as folder:
        scratch, path = Path(folder).resolve(), Path(text).resolve()
        if _is_project(path) or (path.is_file() and path.suffix == ".whl"):
            yield _platforms_only(_from_path(path, scratch))
        else:
            yield _platforms_only(_from_name(text, scratch))


def _is_project(path: Path) -> bool:
    return any((path / name).is_file() for name in ("pyproject.toml", "setup.py"))


def _from_path(path: Path, scratch: Path) -> Target:
    source = path if path.is_dir() else None
    wheel = unpack(build_wheel(path, scratch / "dist") if source else path, scratch / "site")
    declared = wheel.distribution.entry_points.select(group=ENTRY_POINT_GROUP)
    return Target(
        wheel=wheel, source=source, platforms=tuple(sorted(declared.names)), scratch=scratch
    )


def _from_name(name: str, scratch: Path) -> Target:
    every = installed_platforms()
    owners = [entry.dist.name for entry in every.select(name=name) if entry.dist]
    distribution = installed(owners[0]) if owners else None
    if distribution is None:
        raise UsageError(
            f"{name!r} is not a folder with a pyproject.toml, a .whl file, or an installed "
            f"platform. Those installed are: {', '.join(sorted(every.names))}. "
            "If it should be among them, delete any stale .dist-info or .egg-info folder of it."
        )
    if source := editable_source(distribution):
        return replace(_from_path(source.resolve(), scratch), platforms=(name,))
    files = [file.as_posix() for file in distribution.files or ()]
    info = next((f.split("/")[0] for f in files if f.endswith(".dist-info/METADATA")), None)
    if info is None:
        raise UsageError(f"{name!r} was installed without a list of its files. Check its wheel.")
    root = Path(str(distribution.locate_file(""))).resolve()
    kept = [
        file
        for file in files
        if not file.startswith(("..", info))
        and "__pycache__" not in file
        and (root / file).exists()
    ]
    return Target(
        wheel=Wheel(root, tuple(kept), info), source=None, platforms=(name,), scratch=scratch
    )


def _platforms_only(target: Target) -> Target:
    """Of core's own wheel, only the packages of its platforms are a plugin."""
    wheel = target.wheel
    if wheel.name != "core":
        return target
    entries = wheel.distribution.entry_points.select(group=ENTRY_POINT_GROUP)
    folders = tuple(f"{entry.module.replace('.', '/')}/" for entry in entries)
    files = tuple(file for file in wheel.files if file.startswith(folders))
    return replace(target, wheel=replace(wheel, files=files))
