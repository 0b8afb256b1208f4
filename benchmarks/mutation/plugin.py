"""Copies of a plugin, laid out as its wheel would be. The checkout is only read."""

import importlib.metadata
import importlib.util
import os
import runpy
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from mutants import Mutant, mutants

from engine_conformance._targets import Target, open_target
from engine_conformance._template import write_plugin
from engine_conformance._wheel import Wheel


@dataclass(frozen=True)
class Plugin:
    name: str
    folder: Path
    """It holds the unmutated files in `site`, and what their runs have shown."""

    @property
    def simulate(self) -> bool:
        return self.name == "template"

    def copy_in(self) -> None:
        site, package = self.folder / "site", f"engine_{self.name}"
        if self.name == "template":
            write_plugin(self.name, self.folder / "project")
            with open_target(str(self.folder / "project")) as target:
                shutil.copytree(target.wheel.root, site)
            return
        # From the installed plugin, since building native's kernels again takes minutes.
        spec = importlib.util.find_spec(package)
        if spec is None:
            raise SystemExit(f"{package} is not installed. Run: pip install plugins/{package}")
        for part in spec.submodule_search_locations or ():
            leftovers = shutil.ignore_patterns("__pycache__")
            shutil.copytree(part, site / package, ignore=leftovers, dirs_exist_ok=True)
        distribution = importlib.metadata.distribution(package)
        info = site / f"{package}-{distribution.version}.dist-info"
        info.mkdir()
        for name in "METADATA", "entry_points.txt":
            (info / name).write_text(distribution.read_text(name) or "", "utf-8")

    def mutants(self) -> Iterator[Mutant]:
        site = self.folder / "site"
        for path in sorted(site.rglob("*.py")):
            yield from mutants(path.relative_to(site).as_posix(), path.read_text("utf-8"))

    @contextmanager
    def installed(self, mutant: Mutant | None) -> Iterator[Target]:
        with TemporaryDirectory(dir=self.folder, ignore_cleanup_errors=True) as scratch:
            site = Path(shutil.copytree(self.folder / "site", Path(scratch, "site")))
            if mutant:
                (site / mutant.file).write_text(mutant.source, "utf-8")
            info = next(site.glob("*.dist-info"))
            paths = (p for p in sorted(site.rglob("*")) if p.is_file() and p.parent != info)
            wheel = Wheel(site, tuple(p.relative_to(site).as_posix() for p in paths), info.name)
            yield Target(wheel=wheel, source=None, platforms=(self.name,), scratch=Path(scratch))


def enter(target: Target) -> None:
    """Make this process, and those that it starts, load the copy and write only beside it."""
    installed = target.installed(target.platforms[0])
    os.environ.update(installed.env, ENGINE_CACHE_DIR=str(target.scratch / "cache"))
    os.chdir(installed.cwd)
    paths = installed.env["PYTHONPATH"].split(os.pathsep)
    if (hiding := Path(paths[0], "sitecustomize.py")).exists():
        runpy.run_path(str(hiding))
    sys.path[:0] = paths
    spec = importlib.util.find_spec(min(target.wheel.packages))
    assert spec and spec.origin and Path(spec.origin).is_relative_to(target.wheel.root), spec
