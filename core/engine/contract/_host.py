"""The machine as a probe sees it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Host:
    """All that a probe may read, so that it can be run on a mock host.

    Methods take and return absolute paths as the host spells them, and look beneath `root`.
    """

    root: Path = Path("/")
    environ: Mapping[str, str] = field(default_factory=dict)
    uid: int = 0
    gids: frozenset[int] = frozenset()
    packages: Mapping[str, str] = field(default_factory=dict)
    """Installed distributions, by normalised name (`torch-npu`), to their versions."""
    python_path: tuple[Path, ...] = ()
    """The folders that imports search. Like `environ` and `packages`, not beneath `root`."""

    def exists(self, path: str) -> bool:
        return os.path.exists(self._beneath_root(path))

    def read(self, path: str) -> str | None:
        """The file's text, or None if it is missing or unreadable."""
        try:
            return self._beneath_root(path).read_text(encoding="utf-8", errors="replace")
        except OSError:
            return None

    def glob(self, pattern: str) -> list[str]:
        """The paths that match, sorted."""
        found = self.root.glob(pattern.lstrip("/"))
        return sorted(f"/{path.relative_to(self.root).as_posix()}" for path in found)

    def stat(self, path: str) -> os.stat_result | None:
        """The file's mode and owner, or None if it is missing."""
        try:
            return self._beneath_root(path).stat()
        except OSError:
            return None

    def can_open(self, path: str) -> bool:
        """Whether the user may read and write a device node. It is not opened."""
        if self.root == Path("/"):
            # Only the kernel knows of access lists and control groups.
            return os.access(path, os.R_OK | os.W_OK)
        if (node := self.stat(path)) is None:
            return False
        shift = 6 if node.st_uid == self.uid else 3 if node.st_gid in self.gids else 0
        return self.uid == 0 or (node.st_mode >> shift) & 0o6 == 0o6

    def read_module(self, name: str) -> str | None:
        """The source of an installed module such as `torch.version`, which is not imported."""
        for folder in self.python_path:
            if (source := Host(root=folder).read(f"{name.replace('.', '/')}.py")) is not None:
                return source
        return None

    def _beneath_root(self, path: str) -> Path:
        return self.root / path.lstrip("/")
