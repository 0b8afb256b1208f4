"""Facts about a host that are the same for every vendor."""

import re
from dataclasses import dataclass
from typing import Literal

from engine.contract import Host

PCI_DEVICES = "/sys/bus/pci/devices"


@dataclass(frozen=True, kw_only=True)
class PciDevice:
    """Ids are in lower-case hexadecimal, without `0x`. What the host does not tell is empty."""

    path: str
    id: str
    kind: str
    """The class code: `0300..` is a display adapter, `1200..` a processing accelerator."""
    driver: str


def pci_devices(host: Host, vendor: str) -> list[PciDevice]:
    """The devices of a vendor such as `10de`, except those passed through to VMs."""
    found = []
    for path in host.glob(f"{PCI_DEVICES}/*"):
        if _pci_id(host, f"{path}/vendor") != vendor:
            continue
        bound = re.search(r"^DRIVER=(\S+)", host.read(f"{path}/uevent") or "", re.MULTILINE)
        device = PciDevice(
            path=path,
            id=_pci_id(host, f"{path}/device"),
            kind=_pci_id(host, f"{path}/class"),
            driver=bound[1] if bound else "",
        )
        if device.driver != "vfio-pci":
            found.append(device)
    return found


def torch_build(host: Host) -> Literal["cpu", "cuda", "rocm", "xpu"] | None:
    """What the installed torch was built for, or None if there is none. It is not imported."""
    if "torch" not in host.packages:
        return None
    source = host.read_module("torch.version") or ""
    stated = re.findall(r"""^(hip|cuda|xpu)\b[^=\n]*=\s*['"]""", source, re.MULTILINE)
    label = host.packages["torch"].partition("+")[2]
    if "hip" in stated or "rocm" in label:
        return "rocm"
    if "xpu" in stated or label == "xpu":
        return "xpu"
    # PyPI's torch has no label, and is the CUDA build unless its source says otherwise.
    return "cuda" if "cuda" in stated or label.startswith("cu") or not (label or source) else "cpu"


def container(host: Host) -> Literal["Apptainer", "Docker", "Kubernetes"] | None:
    """Singularity counts as Apptainer and Podman as Docker, since they take the same flags."""
    # Not any APPTAINER_* variable: clusters set APPTAINER_CACHEDIR and the like outside too.
    inside = re.compile(r"(APPTAINER|SINGULARITY)_(CONTAINER|NAME|COMMAND|ENVIRONMENT)")
    if host.exists("/.singularity.d") or any(map(inside.fullmatch, host.environ)):
        return "Apptainer"
    if "KUBERNETES_SERVICE_HOST" in host.environ or host.exists("/var/run/secrets/kubernetes.io"):
        return "Kubernetes"
    if host.exists("/.dockerenv") or host.exists("/run/.containerenv"):
        return "Docker"
    return None


def container_memory_limit(host: Host) -> int | None:
    """In bytes, from cgroup v2. psutil and /proc/meminfo report the whole machine instead."""
    limit = (host.read("/sys/fs/cgroup/memory.max") or "").strip()
    return int(limit) if limit.isdecimal() else None


def _pci_id(host: Host, path: str) -> str:
    return (host.read(path) or "").strip().lower().removeprefix("0x")
