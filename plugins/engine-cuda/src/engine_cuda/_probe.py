"""Finds NVIDIA GPUs from the driver's files, without loading CUDA."""

import re
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from engine import sdk
from engine.contract import Device, Host, Probe, Status
from engine_triton import check_software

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
# PCI ids grow with the generations. torch's own `has_triton` rules out those before Volta.
_FIRST_VOLTA, _FIRST_TURING, _FIRST_BLACKWELL = "1d81", "1e00", "2900"
# The releases of CUDA whose torch has kernels for them: see PYTORCH_RELEASES_CODE_CC in torch.cuda.
_LAST_CUDA_FOR_VOLTA, _FIRST_CUDA_FOR_BLACKWELL = (12, 6), (12, 8)
# The oldest driver for each major release of CUDA.
_OLDEST_DRIVER = {12: 525, 13: 580}


@dataclass(frozen=True)
class _Gpu:
    name: str
    node: str
    uuid: str = ""
    pci_id: str = ""
    """Empty if the PCI bus does not show it."""

    @property
    def too_old(self) -> bool:
        return "" < self.pci_id < _FIRST_VOLTA

    @property
    def volta(self) -> bool:
        return _FIRST_VOLTA <= self.pci_id < _FIRST_TURING

    @property
    def blackwell_or_newer(self) -> bool:
        return self.pci_id >= _FIRST_BLACKWELL


def probe(host: Host) -> Probe:
    versions = {name: host.packages[name] for name in ("torch", "triton") if name in host.packages}
    if driver := _driver_version(host):
        versions["driver"] = driver
    return replace(_diagnose(host), versions=versions)


def _diagnose(host: Host) -> Probe:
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
            gpu = _Gpu("NVIDIA GPU", "/dev/nvidia0", pci_id=card.id)
            return _check(host, [gpu], ["/dev/nvidiactl"])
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
    if failure := _GPU.check_nodes(host, control_nodes, wanted):
        return failure
    opened = [gpu for gpu in gpus if host.can_open(gpu.node)]
    devices = tuple(
        Device(name=opened[index].name, index=index)
        for index in _visible(opened, host.environ.get(_VARIABLE))
        if not opened[index].too_old
    )
    if not devices:
        indices = ", ".join(str(index) for index, gpu in enumerate(opened) if not gpu.too_old)
        return _GPU.hidden(host, [_VARIABLE], f"every NVIDIA GPU is hidden (usable: {indices})")
    chosen = [opened[device.index] for device in devices]
    if failure := _check_software(host, chosen):
        return replace(failure, known_devices=devices)
    return Probe(
        status=Status.READY,
        devices=devices,
        priority=100,
        imports={"triton": _install_torch(host, chosen)},
    )


def _visible(gpus: list[_Gpu], listing: str | None) -> list[int]:
    """Entries are indices or UUID prefixes. A bad one ends the list; a repeat hides all."""
    if listing is None:
        return list(range(len(gpus)))
    if listing.startswith("MIG-"):  # No file has a slice's UUID, and a process gets one slice.
        return [0]
    chosen: list[int] = []
    for entry in map(str.strip, listing.split(",")):
        named = [
            index
            for index, gpu in enumerate(gpus)
            if entry == str(index) or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))
        ]
        if entry.startswith("GPU-") and not any(gpu.uuid for gpu in gpus):
            named = [len(chosen)][: len(gpus) - len(chosen)]  # Unknown UUIDs are assumed valid.
        if len(named) != 1:
            break
        if named[0] in chosen:
            return []
        chosen += named
    return chosen


def _check_software(host: Host, gpus: list[_Gpu]) -> Probe | None:
    volta = next((gpu.name for gpu in gpus if gpu.volta), None)
    blackwell = next((gpu.name for gpu in gpus if gpu.blackwell_or_newer), None)
    if volta and blackwell:
        return _GPU.unfit(
            f"no build of torch has kernels for both {volta} and {blackwell}",
            f"choose one kind with {_VARIABLE}",
        )
    install = _install_torch(host, gpus)
    if failure := check_software(host, _GPU, "cuda", install):
        return failure
    if (cuda := _torch_cuda_version(host)) is None:
        return None
    built = f"torch {host.packages['torch']} is built for CUDA {cuda[0]}.{cuda[1]}"
    if volta and cuda > _LAST_CUDA_FOR_VOLTA:
        return _GPU.unfit(f"{built}, but {volta} (Volta) needs the build for 12.6", install)
    if blackwell and cuda < _FIRST_CUDA_FOR_BLACKWELL:
        return _GPU.unfit(f"{built}, but {blackwell} needs a build for 12.8 or newer", install)
    # NVIDIA's compatibility package lets a newer CUDA run on an older driver.
    compatible = "compat" in host.environ.get("LD_LIBRARY_PATH", "") or host.glob(
        "/etc/ld.so.conf.d/*compat*"
    )
    if not compatible and _driver_is_older_than(host, cuda[0]):
        return _GPU.unfit(
            f"{built}, which needs driver {_OLDEST_DRIVER[cuda[0]]} or newer, "
            f"but {_driver_version(host)} is loaded",
            "sudo ubuntu-drivers install" if _driver_is_older_than(host, 12) else install,
        )
    return None


def _torch_cuda_version(host: Host) -> tuple[int, int] | None:
    source = host.read_module("torch.version") or ""
    found = re.search(r"^cuda\b.*= *.(\d+)\.(\d+)", source, re.MULTILINE)
    return (int(found[1]), int(found[2])) if found else None


def _install_torch(host: Host, gpus: list[_Gpu]) -> str:
    if any(gpu.volta for gpu in gpus):
        return _INSTALL_TORCH + "cu126"
    if not _driver_is_older_than(host, 13):
        return _INSTALL_TORCH + "cu130"
    return _INSTALL_TORCH + ("cu129" if any(gpu.blackwell_or_newer for gpu in gpus) else "cu126")


def _driver_is_older_than(host: Host, cuda: int) -> bool:
    driver = _driver_version(host)
    return bool(driver) and int(driver.partition(".")[0]) < _OLDEST_DRIVER.get(cuda, 0)


def _driver_version(host: Host) -> str:
    found = re.search(r"\b\d{3}\.\d+(\.\d+)?", host.read(f"{_DRIVER}/version") or "")
    return found[0] if found else ""


def _listed_gpus(host: Host, cards: list[sdk.PciDevice]) -> list[_Gpu]:
    """In the order of the PCI bus, which is CUDA's too among cards of one model."""
    ids = {PurePosixPath(card.path).name: card.id for card in cards}
    gpus = []
    for number, path in enumerate(host.glob(f"{_DRIVER}/gpus/*/information")):
        lines = (line.partition(":") for line in (host.read(path) or "").splitlines())
        fields = {name: value.strip() for name, _, value in lines}
        gpus.append(
            _Gpu(
                name=fields.get("Model", "NVIDIA GPU"),
                node=f"/dev/nvidia{fields.get('Device Minor', number)}",
                # Until something has used the GPU, its UUID is all question marks.
                uuid="" if "?" in (uuid := fields.get("GPU UUID", "")) else uuid,
                pci_id=ids.get(PurePosixPath(path).parent.name, ""),
            )
        )
    # Some sandboxes pass the nodes on, but not the driver's files.
    return gpus or [_Gpu("NVIDIA GPU", node) for node in host.glob("/dev/nvidia[0-9]*")]
