"""Finds NVIDIA GPUs from the driver's files, without loading CUDA."""

import re
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from engine import sdk
from engine.contract import Device, Host, Probe, Status

_GPU = sdk.Accelerator(
    name="NVIDIA GPU",
    driver_remedy="sudo modprobe nvidia (if there is no such module: sudo ubuntu-drivers install)",
    node_remedy="sudo nvidia-smi (it makes the nodes)",
    docker_flags="--gpus all",
    apptainer_flags="--nv",
    kubernetes_resource="nvidia.com/gpu",
)
_DRIVER = "/proc/driver/nvidia"
_WSL_DRIVER = "/usr/lib/wsl/lib/libcuda.so.1"
_VARIABLE = "CUDA_VISIBLE_DEVICES"
_INSTALL_TORCH = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/"
# PCI ids grow with the generations. Triton has nothing for those before Volta.
_FIRST_VOLTA = "1d81"
# The oldest driver for each major release of CUDA.
_OLDEST_DRIVER = {12: 525, 13: 580}


@dataclass(frozen=True)
class _Gpu:
    name: str
    node: str
    uuid: str = ""
    too_old: bool = False


def probe(host: Host) -> Probe:
    versions = {name: host.packages[name] for name in ("torch", "triton") if name in host.packages}
    if driver := _driver_version(host):
        versions["driver"] = driver
    return replace(_diagnosis(host), versions=versions)


def _diagnosis(host: Host) -> Probe:
    # The same vendor id is on each card's sound device, and on NVSwitch.
    cards = [card for card in sdk.pci_devices(host, "10de") if card.kind[:2] in ("03", "")]
    if gpus := _listed_gpus(host, cards):
        if all(gpu.too_old for gpu in gpus):
            return _GPU.absent(host, f"{_DRIVER}/gpus lists only {gpus[0].name}, too old")
        return _check(host, gpus, ["/dev/nvidiactl"])
    if host.exists("/dev/dxg"):
        if host.exists(_WSL_DRIVER):
            return _check(host, [_Gpu("NVIDIA GPU through WSL", "/dev/dxg")], [])
        return _GPU.absent(host, f"this is WSL (/dev/dxg), and Windows gives it no {_WSL_DRIVER}")
    for card in cards:
        if card.id < _FIRST_VOLTA or _only_drives_a_display(host, card):
            continue
        if card.driver == "nvidia" or host.exists(_DRIVER) or host.exists("/sys/module/nvidia"):
            return _check(host, [_Gpu("NVIDIA GPU", "/dev/nvidia0")], ["/dev/nvidiactl"])
        return _GPU.without_driver(host, card.path, _DRIVER)
    if cards:
        return _GPU.absent(host, f"{cards[0].path} is too old, or only drives a display (nouveau)")
    return _GPU.absent(host, f"there is no /dev/nvidia0, and none in {_DRIVER} or on the PCI bus")


def _only_drives_a_display(host: Host, card: sdk.PciDevice) -> bool:
    """nouveau also takes a server's cards until NVIDIA's driver is installed."""
    laptop = bool(host.glob("/sys/class/power_supply/BAT*"))
    return card.driver == "nouveau" and (laptop or card.kind.startswith("0300"))


def _check(host: Host, gpus: list[_Gpu], control_nodes: list[str]) -> Probe:
    wanted = [gpu.node for gpu in gpus if not gpu.too_old]
    if trouble := _GPU.check_nodes(host, control_nodes, wanted):
        return trouble
    opened = [gpu for gpu in gpus if host.can_open(gpu.node)]
    devices = tuple(
        Device(name=opened[index].name, index=index)
        for index in _visible(opened, host.environ.get(_VARIABLE))
        if not opened[index].too_old
    )
    if not devices:
        indices = ", ".join(str(index) for index, gpu in enumerate(opened) if not gpu.too_old)
        return _GPU.hidden(host, [_VARIABLE], f"every NVIDIA GPU is hidden (usable: {indices})")
    return _check_software(host) or Probe(
        status=Status.READY,
        devices=devices,
        priority=100,
        imports={"triton": _install_torch(host)},
    )


def _visible(gpus: list[_Gpu], listing: str | None) -> list[int]:
    """Entries are indices or starts of UUIDs. A bad one ends the list; a repeated one voids it."""
    if listing is None:
        return list(range(len(gpus)))
    if listing.startswith("MIG-"):  # No file tells a slice's UUID, and a process gets one slice.
        return [0]
    chosen: list[int] = []
    for entry in map(str.strip, listing.split(",")):
        named = [
            index
            for index, gpu in enumerate(gpus)
            if entry == str(index) or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))
        ]
        if entry.startswith("GPU-") and not any(gpu.uuid for gpu in gpus):
            named = [len(chosen)][: len(gpus) - len(chosen)]  # Unknown UUIDs are taken on trust.
        if len(named) != 1:
            break
        if named[0] in chosen:
            return []
        chosen += named
    return chosen


def _check_software(host: Host) -> Probe | None:
    build = sdk.torch_build(host)
    if build is None:
        return _GPU.unfit("torch is not installed", _install_torch(host))
    torch = f"torch {host.packages['torch']}"
    if build != "cuda":
        return _GPU.unfit(
            f"{torch} is a {build.upper()} build, not a CUDA build", _install_torch(host)
        )
    cuda = re.search(r"^cuda\b.*= *.(\d+)", host.read_module("torch.version") or "", re.MULTILINE)
    # NVIDIA's compatibility package lets a newer CUDA run on an older driver.
    compatible = "compat" in host.environ.get("LD_LIBRARY_PATH", "") or host.glob(
        "/etc/ld.so.conf.d/*compat*"
    )
    if cuda and not compatible and _driver_is_older_than(host, int(cuda[1])):
        return _GPU.unfit(
            f"{torch} is built for CUDA {cuda[1]}, which needs driver "
            f"{_OLDEST_DRIVER[int(cuda[1])]} or newer, but {_driver_version(host)} is loaded",
            "sudo ubuntu-drivers install"
            if _driver_is_older_than(host, 12)
            else _install_torch(host),
        )
    if "triton" not in host.packages and "pytorch-triton" not in host.packages:
        return _GPU.unfit("Triton is not installed", "pip install triton")
    return None


def _install_torch(host: Host) -> str:
    return _INSTALL_TORCH + ("cu126" if _driver_is_older_than(host, 13) else "cu130")


def _driver_is_older_than(host: Host, cuda: int) -> bool:
    driver = _driver_version(host)
    return bool(driver) and int(driver.partition(".")[0]) < _OLDEST_DRIVER.get(cuda, 0)


def _driver_version(host: Host) -> str:
    found = re.search(r"\b\d{3}\.\d+(\.\d+)?", host.read(f"{_DRIVER}/version") or "")
    return found[0] if found else ""


def _listed_gpus(host: Host, cards: list[sdk.PciDevice]) -> list[_Gpu]:
    """In the order of the PCI bus, which is CUDA's too among cards of one model."""
    old = {PurePosixPath(card.path).name for card in cards if card.id < _FIRST_VOLTA}
    gpus = []
    for number, path in enumerate(host.glob(f"{_DRIVER}/gpus/*/information")):
        lines = (line.partition(":") for line in (host.read(path) or "").splitlines())
        facts = {name: value.strip() for name, _, value in lines}
        gpus.append(
            _Gpu(
                name=facts.get("Model", "NVIDIA GPU"),
                node=f"/dev/nvidia{facts.get('Device Minor', number)}",
                # Until something has used the GPU, its UUID is all question marks.
                uuid="" if "?" in (uuid := facts.get("GPU UUID", "")) else uuid,
                too_old=PurePosixPath(path).parent.name in old,
            )
        )
    # Some sandboxes pass the nodes on, but not the driver's files.
    return gpus or [_Gpu("NVIDIA GPU", node) for node in host.glob("/dev/nvidia[0-9]*")]
