"""Finds AMD GPUs as ROCm's runtime does, from the kernel's topology, without loading it."""

import re
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from engine import sdk
from engine.contract import Device, Host, Probe, Status
from engine_triton import check_software

_GPU = sdk.Accelerator(
    name="AMD GPU",
    driver_remedy="sudo modprobe amdgpu (if there is no such module: sudo apt install amdgpu-dkms)",
    node_remedy="sudo udevadm trigger --subsystem-match=kfd --subsystem-match=drm",
    docker_flags="--device /dev/kfd --device /dev/dri",
    apptainer_flags="--rocm",
    kubernetes_resource="amd.com/gpu",
)
_TOPOLOGY = "/sys/class/kfd/kfd/topology/nodes"
_INSTALL_TORCH = (
    "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/rocm7.2"
)
_PACKAGES = ("rocm", "torch", "triton-rocm", "pytorch-triton-rocm", "triton")
_VARIABLES = (
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
)
# Instinct cards, and the Radeon cards that are sold for compute too.
_COMPUTE_PCI_IDS = re.compile("738[ce]|740[8cf]|7410|7[45][ab].|73(a[13]|bf)|74[4-8].|75[59].")
_TOO_OLD = re.compile("gfx([6-8]..|90[0-79c]|101.)")
_INTEGRATED = re.compile("gfx(103[3567]|1103|115[023])")


@dataclass(frozen=True)
class _Gpu:
    device: Device
    node: str
    uuid: str = ""
    integrated: bool = False

    @property
    def too_old(self) -> bool:
        return bool(_TOO_OLD.fullmatch(self.device.architecture))


def probe(host: Host) -> Probe:
    return replace(_diagnose(host), versions=_versions(host))


def _diagnose(host: Host) -> Probe:
    gpus = _listed_gpus(host)
    if any(not gpu.integrated and not gpu.too_old for gpu in gpus):
        return _check(host, gpus)
    cards = [
        card
        for card in sdk.pci_devices(host, "1002")
        if card.kind.startswith("12") or _COMPUTE_PCI_IDS.fullmatch(card.id)
    ]
    if cards and host.exists(_TOPOLOGY):
        # The kernel refuses to describe a GPU that a control group withholds.
        nodes = host.glob("/dev/dri/renderD*") or ["/dev/dri/renderD128"]
        return _GPU.check_nodes(host, ["/dev/kfd"], nodes) or _GPU.unreachable(
            f"{cards[0].path} is an AMD GPU, but {_TOPOLOGY} does not show it to this process",
            f"in a container, add {_GPU.docker_flags}; else see why: sudo dmesg | grep amdgpu",
        )
    if cards:
        return _GPU.without_driver(host, cards[0].path, _TOPOLOGY)
    if any(not gpu.too_old for gpu in gpus):
        # A laptop's integrated GPU serves if all is set up, but is no reason to refuse the CPU.
        found = _check(host, gpus)
        if found.status is Status.READY:
            return found
        reason = f"the only AMD GPU is an integrated one, and {found.reason}"
        return replace(found, status=Status.ABSENT, reason=reason, reachable=False)
    if gpus:
        return _GPU.absent(host, f"{_TOPOLOGY} lists only {gpus[0].device.architecture}, too old")
    if host.exists("/dev/dxg"):
        return _check_wsl(host)
    return _GPU.absent(host, f"none is in {_TOPOLOGY} (for /dev/kfd) or /sys/bus/pci/devices")


def _check(host: Host, gpus: list[_Gpu]) -> Probe:
    supported = [gpu for gpu in gpus if not gpu.too_old]
    # Beside a card, an integrated GPU would only slow the other ranks down.
    discrete = [gpu for gpu in supported if not gpu.integrated]
    wanted = [gpu.node for gpu in discrete or supported]
    if failure := _GPU.check_nodes(host, ["/dev/kfd"], wanted):
        return failure
    # A container's sysfs lists all of the host's GPUs. The runtime counts those it can open.
    opened = [
        replace(gpu, device=replace(gpu.device, index=index))
        for index, gpu in enumerate(gpu for gpu in gpus if host.can_open(gpu.node))
    ]
    return _check_visible(host, opened, wanted)


def _check_wsl(host: Host) -> Probe:
    """Windows drives the GPU and hides its vendor, so an installed ROCm counts as evidence."""
    if sdk.torch_build(host) != "rocm" and not host.exists(_rocm_path(host)):
        return _GPU.absent(host, f"this is WSL (/dev/dxg), with no ROCm in {_rocm_path(host)}")
    gpu = _Gpu(Device(name="AMD GPU through WSL"), "/dev/dxg")
    return _GPU.check_nodes(host, [], [gpu.node]) or _check_visible(host, [gpu], [gpu.node])


def _check_visible(host: Host, gpus: list[_Gpu], wanted: list[str]) -> Probe:
    rocr, hip = (host.environ.get(name) for name in _VARIABLES[:2])
    # HIP takes the first of its variables that is set, and indexes into what ROCR has left.
    hip_variable = next((name for name in _VARIABLES[1:] if name in host.environ), "")
    left = _filtered(gpus, rocr)
    visible = [gpu for gpu in _filtered(left, host.environ.get(hip_variable)) if gpu.node in wanted]
    # torch raises at this, even if a GPU is left.
    too_many = rocr is not None and hip is not None and hip.count(",") > rocr.count(",")
    if rocr and left and hip_variable and (too_many or not visible):
        problem = (
            f"these filter twice, as {hip_variable} indexes into the {len(left)} that ROCR leaves"
        )
        return _GPU.hidden(host, _VARIABLES, problem, _double_filter_remedy(host, len(left)))
    if not visible:
        indices = ", ".join(str(gpu.device.index) for gpu in gpus if gpu.node in wanted)
        return _GPU.hidden(host, _VARIABLES, f"every AMD GPU is hidden (usable: {indices})")
    devices = tuple(gpu.device for gpu in visible)
    if failure := check_software(host, _GPU, "rocm", _INSTALL_TORCH):
        return replace(failure, known_devices=devices)
    return Probe(
        status=Status.READY, devices=devices, priority=100, imports={"triton": _INSTALL_TORCH}
    )


def _double_filter_remedy(host: Host, count: int) -> str:
    """The commands that leave the choice to ROCR. Ray refuses its variable without HIP's."""
    export = f"export HIP_VISIBLE_DEVICES={','.join(map(str, range(count)))}"
    others = " ".join(name for name in _VARIABLES[2:] if name in host.environ)
    return f"unset {others}; {export}" if others else export


def shares_host_memory(device: Device) -> bool:
    """Such a GPU can use more than the memory that the kernel may list for it."""
    # HSA_OVERRIDE_GFX_VERSION changes the architecture. Such a GPU's name has the real one.
    names = device.architecture, device.name.removeprefix("AMD ")
    return any(_INTEGRATED.fullmatch(name) or name == "gfx1151" for name in names)


def _filtered(gpus: list[_Gpu], listing: str | None) -> list[_Gpu]:
    """Entries are indices or UUIDs. A bad or repeated one ends the list."""
    if listing is None:
        return gpus
    chosen: list[_Gpu] = []
    for entry in (entry.strip().lower() for entry in listing.split(",")):
        named = [
            gpu
            for index, gpu in enumerate(gpus)
            if entry == str(index) or (entry.startswith("gpu-") and gpu.uuid.startswith(entry))
        ]
        if len(named) != 1 or named[0] in chosen:
            break
        chosen += named
    return chosen


def _listed_gpus(host: Host) -> list[_Gpu]:
    gpus = []
    folders = host.glob(f"{_TOPOLOGY}/[0-9]*")
    for folder in sorted(folders, key=lambda path: int(PurePosixPath(path).name)):
        node = _properties(host, folder)
        if not node.get("simd_count"):  # A CPU, or a GPU that is withheld.
            continue
        version = node.get("gfx_target_version", 0)
        real = _architecture(version // 10000, version // 100 % 100, version % 100)
        override = re.fullmatch(
            r"(\d+)\.(\d+)\.(\d+)", host.environ.get("HSA_OVERRIDE_GFX_VERSION", "")
        )
        banks = [_properties(host, bank) for bank in host.glob(f"{folder}/mem_banks/*")]
        render = f"renderD{node.get('drm_render_minor', 128)}"
        product = host.read(f"/sys/class/drm/{render}/device/product_name") or ""
        device = Device(
            name=product.strip() or f"AMD {real}",
            architecture=_architecture(*map(int, override.groups())) if override else real,
            memory_bytes=sum(bank.get("size_in_bytes", 0) for bank in banks) or None,
        )
        uuid = f"gpu-{node.get('unique_id', 0):016x}"
        gpus.append(_Gpu(device, f"/dev/dri/{render}", uuid, bool(_INTEGRATED.fullmatch(real))))
    return gpus


def _architecture(major: int, minor: int, step: int) -> str:
    return f"gfx{major}{minor:x}{step:x}"


def _properties(host: Host, folder: str) -> dict[str, int]:
    lines = re.findall(r"^(\w+) (\d+)", host.read(f"{folder}/properties") or "", re.MULTILINE)
    return {name: int(value) for name, value in lines}


def _rocm_path(host: Host) -> str:
    return host.environ.get("ROCM_PATH") or "/opt/rocm"


def _versions(host: Host) -> dict[str, str]:
    files = {"driver": "/sys/module/amdgpu/version", "rocm": f"{_rocm_path(host)}/.info/version"}
    read = {name: text.strip() for name, path in files.items() if (text := host.read(path))}
    return read | {n: host.packages[n] for n in _PACKAGES if n in host.packages}
