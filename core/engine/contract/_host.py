"""The machine as a probe sees it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Host:
    """All that a probe may read, so that it can be run on a described host.

    Methods take and return absolute paths as the host spells them, and look beneath `root`.
    """

    root: Path = Path("/")
    environ: Mapping[str, str] = field(default_factory=dict)
    uid: int = 0
    gids: frozenset[int] = frozenset()
    packages: Mapping[str, str] = field(default_factory=dict)
    """Installed distributions, by normalised name (`torch-npu`), to their versions."""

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

    def _beneath_root(self, path: str) -> Path:
        return self.root / path.lstrip("/")
