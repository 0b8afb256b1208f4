"""What checks are given, and what they return."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

LEFT_OUT_BY_ONLY = "left out by --only"
LEFT_OUT_BY_FAIL_FAST = "left out by --fail-fast"


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One fault. `check` is a stable id, such as `static.missing-member`."""

    check: str
    expected: str
    found: str
    fix: str
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The result of one check: its findings, or why it did not run."""

    check: str
    findings: tuple[Finding, ...] = ()
    skipped: str | None = None
    blocking: bool = False
    """Its findings kept other checks from running, so no waiver excuses them."""


@dataclass(frozen=True, kw_only=True)
class Installed:
    """Where to start a Python so that it sees the built wheel, and not its sources."""

    platform: str
    env: Mapping[str, str]
    """The child's whole environment."""
    cwd: Path
    site: Path | None
    """Where the wheel was unpacked; None for a plugin that is checked where it is installed."""


class TierUnavailable(Exception):
    """A tier cannot run here. The message says why."""


class UsageError(Exception):
    """The kit was called in a way that it cannot act on. The message says what to change."""
