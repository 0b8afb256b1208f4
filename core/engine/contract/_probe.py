"""What a platform found on a host."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum


class Status(StrEnum):
    READY = "ready"
    """A worker can start here."""
    ABSENT = "absent"
    """The host shows no sign of this hardware."""
    UNUSABLE = "unusable"
    """The hardware is there, but hidden, forbidden, or without its driver or SDK.

    Core also sets this where a cluster's scheduler has granted no device.
    """
    BROKEN = "broken"
    """The plugin itself failed to load or to probe. Core sets this; a plugin does not."""


@dataclass(frozen=True, kw_only=True)
class Device:
    """What one rank runs on: a card, or one core of a chip."""

    name: str
    index: int = 0
    """Its number on the host, as the vendor's visibility variable counts."""
    architecture: str = ""
    memory_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Probe:
    """The usable devices, or the first thing to fix."""

    status: Status
    devices: tuple[Device, ...] = ()
    """The usable ones. When ready there is at least one."""
    reason: str = ""
    """Unless ready: what is wrong, naming the path or variable that shows it."""
    remedy: str = ""
    """Unless ready: a command or setting that can be pasted."""
    versions: Mapping[str, str] = field(default_factory=dict)
    """Driver and SDK versions, for bug reports."""
    priority: int = 0
    """Automatic selection takes the ready accelerator with the highest, or else the highest of the
    other platforms. `cpu` has 0, and accelerators 100. Below 0, a platform runs only if named."""
    reachable: bool = False
    """When unusable: the devices can be opened, so the fault is not in a cluster's allocation."""
    scheduler_resource: str = "gpu"
    """What clusters usually call the device, as in `sbatch --gres=gpu:1`."""
    imports: Mapping[str, str] = field(default_factory=dict)
    """When ready: SDK modules whose import touches no device, each with the remedy if it fails.

    Core tries them in another process, so that the user is shown the real error at once.
    """
    import_environ: Mapping[str, str] = field(default_factory=dict)
    """Variables to set in that process."""
    known_devices: tuple[Device, ...] = ()
    """When unusable only for its software: the devices that it will have once that is installed.

    `engine doctor MODEL` estimates memory for them, as if this probe were ready. Since 1.1.
    """
