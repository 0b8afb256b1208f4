"""The files of one distribution, as they are once installed."""

import importlib.metadata
import zipfile
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from packaging.utils import canonicalize_name

from engine_conformance._results import UsageError

ENTRY_POINT_GROUP = "engine.plugins.v1"
_MODULE_SUFFIXES = (".py", ".pyc", ".so", ".pyd")


@dataclass(frozen=True)
class Wheel:
    root: Path
    files: tuple[str, ...]
    """Relative to `root`, without the metadata."""
    info: str
    """The name of the `.dist-info` folder."""

    @cached_property
    def distribution(self) -> importlib.metadata.Distribution:
        return importlib.metadata.PathDistribution(self.root / self.info)

    @property
    def name(self) -> str:
        return canonicalize_name(self.distribution.name)

    @property
    def metadata_file(self) -> str:
        return f"{self.info}/METADATA"

    @cached_property
    def modules(self) -> dict[str, str]:
        """Each module's file, by its dotted name."""
        return {name: file for file in self.files if (name := module_name(file))}

    @cached_property
    def importable(self) -> frozenset[str]:
        """The modules, and the folders, which import as namespaces."""
        folders = {folder for file in self.files for folder in PurePosixPath(file).parents[:-1]}
        return frozenset(self.modules) | {".".join(folder.parts) for folder in folders}

    @cached_property
    def packages(self) -> frozenset[str]:
        """The outermost names that are the wheel's alone. A bare namespace may be shared."""
        names = {
            file.rpartition("/")[0].replace("/", ".") or name for name, file in self.modules.items()
        }
        return frozenset(name for name in names if not within(name.rpartition(".")[0], *names))

    def owns(self, name: str) -> bool:
        return within(name, *self.packages)

    def line_of(self, file: str, text: str) -> int | None:
        """The first line of the file that has the text."""
        lines = (self.root / file).read_text("utf-8", "replace").splitlines()
        return next((number for number, line in enumerate(lines, 1) if text in line), None)


def within(name: str, *packages: str) -> bool:
    return any(name == package or name.startswith(f"{package}.") for package in packages)


def module_name(file: str) -> str | None:
    if not file.endswith(_MODULE_SUFFIXES) or "__pycache__" in file:
        return None
    *folders, base = file.split("/")
    parts = [*folders, base.partition(".")[0]]
    if not all(map(str.isidentifier, folders)):
        return None
    return ".".join(folders if parts[-1] == "__init__" else parts)


def unpack(path: Path, site: Path) -> Wheel:
    """Lay the wheel out in `site` as an installer would. Nothing in it runs."""
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                top, *rest = member.filename.split("/", 2)
                if top.endswith(".data"):
                    if len(rest) < 2 or rest[0] not in ("purelib", "platlib") or not rest[1]:
                        continue
                    member.filename = rest[1]
                written = Path(archive.extract(member, site))
                if member.external_attr >> 16 & 0o100:
                    written.chmod(0o755)
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{path} cannot be read as a wheel: {error}") from error
    infos = [file.parent.name for file in site.glob("*.dist-info/METADATA")]
    if len(infos) != 1:
        raise UsageError(f"{path} is not a wheel: it must have one .dist-info/METADATA.")
    files = sorted(file.relative_to(site).as_posix() for file in site.rglob("*") if file.is_file())
    wheel = Wheel(site, tuple(f for f in files if not f.startswith(f"{infos[0]}/")), infos[0])
    try:
        list(wheel.distribution.entry_points)
        named = all(key in wheel.distribution.metadata for key in ("Name", "Version"))
    except (TypeError, ValueError) as error:
        raise UsageError(f"{path} has metadata that cannot be read: {error}") from error
    if not named:
        raise UsageError(f"{path} is not a wheel: its METADATA must have a Name and a Version.")
    return wheel
