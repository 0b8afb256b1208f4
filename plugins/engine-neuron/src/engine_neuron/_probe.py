"""Finds Inferentia and Trainium cores from the driver's files, without loading the SDK."""

import re
from dataclasses import dataclass, replace

from engine import sdk
from engine.contract import Device, Host, Probe, Status
from engine_neuron._stacks import LITE, TOO_OLD_FOR_LITE, search_path

_CHIP = sdk.Accelerator(
    name="AWS Neuron chip",
    driver_remedy="sudo apt install aws-neuronx-dkms && sudo modprobe neuron",
    node_remedy="sudo modprobe -r neuron && sudo modprobe neuron",
    docker_flags="--device /dev/neuron0",
    apptainer_flags="--bind /dev/neuron0",
    kubernetes_resource="aws.amazon.com/neuron",
    scheduler_resource="neuron",  # AWS defines none. Sites use this, or `neuroncore`.
)
_SYSFS = "/sys/devices/virtual/neuron_device"
_INDEX = "--extra-index-url https://pip.repos.neuron.amazonaws.com"
_XLA, _COMPILER = "torch-neuronx", "neuronx-cc"
_ON_PYPI = (_XLA, LITE, _COMPILER)
_VISIBLE, _COUNT = "NEURON_RT_VISIBLE_CORES", "NEURON_RT_NUM_CORES"


@dataclass(frozen=True)
class _Kind:
    name: str
    architecture: str
    cores: int
    gibibytes: int
    pci_ids: tuple[str, ...] = ()


_KINDS = (
    _Kind("Inferentia", "inf1", 4, 8, ("7064", "7065", "7066", "7067")),
    _Kind("Inferentia2", "inf2", 2, 32, ("7264",)),
    _Kind("Trainium1", "trn1", 2, 32, ("7164",)),
    _Kind("Trainium2", "trn2", 8, 96, ("7364",)),
    _Kind("Trainium3", "trn3", 8, 144),
)


def probe(host: Host) -> Probe:
    names = (_XLA, LITE, _COMPILER, "libneuronxla", "torch", "torch-xla")
    versions = {name: host.packages[name] for name in names if _is_real(host, name)}
    if driver := host.read("/sys/module/neuron/version"):
        versions["driver"] = driver.strip()
    return replace(_diagnose(host), versions=versions)


def _diagnose(host: Host) -> Probe:
    chips = _numbers(host, f"{_SYSFS}/neuron") or _numbers(host, "/dev/neuron")
    if not chips:
        if not (cards := _cards(host)):
            return _CHIP.absent(host, f"there is no /dev/neuron0, and none in {_SYSFS} or on PCI")
        if not host.exists("/sys/module/neuron"):
            return _CHIP.without_driver(host, cards[0][0].path, _SYSFS)
    nodes = [f"/dev/neuron{number}" for number in chips or [0]]
    if failure := _CHIP.check_nodes(host, [], nodes):
        return failure
    kind = _kind(host)
    if kind.architecture == "inf1":
        return _CHIP.unfit(
            "Inferentia 1 has an SDK of its own, which this plugin does not support",
            "use an inf2, trn1 or trn2 instance",
        )
    # From Trn2 on, two cores work as one by default.
    paired = kind.cores == 8 and host.environ.get("NEURON_LOGICAL_NC_CONFIG", "").strip() != "1"
    per_chip = kind.cores // 2 if paired else kind.cores
    total = per_chip * sum(map(host.can_open, nodes))
    if not (cores := _visible(host, total)):
        problem = f"that is no choice among this host's cores, which are 0-{total - 1}"
        return _CHIP.hidden(host, [_VISIBLE, _COUNT], problem)
    core = Device(
        name=f"{kind.name} core",
        architecture=kind.architecture,
        memory_bytes=(kind.gibibytes << 30) // per_chip or None,
    )
    devices = tuple(replace(core, index=index) for index in cores)
    found = _check_software(host, kind, devices)
    return found if found.devices else replace(found, known_devices=devices)


def _visible(host: Host, total: int) -> list[int]:
    """Both variables count cores, not chips. The runtime refuses one that it does not have."""
    if (listing := host.environ.get(_VISIBLE)) is None:
        count = host.environ.get(_COUNT, "0").strip()
        return list(range(int(count) or total)) if count.isdecimal() and int(count) <= total else []
    cores: list[int] = []
    for entry in listing.split(","):
        span = re.fullmatch(r"(\d+)(?:-(\d+))?", entry.strip())
        if not span or not int(span[1]) <= (last := int(span[2] or span[1])) < total:
            return []
        cores += range(int(span[1]), last + 1)
    return list(dict.fromkeys(cores))


def _check_software(host: Host, kind: _Kind, devices: tuple[Device, ...]) -> Probe:
    prefers_lite = _is_real(host, LITE) or not _is_real(host, _XLA)
    lite = prefers_lite and kind.architecture not in TOO_OLD_FOR_LITE
    stack, extra = (LITE, "lite") if lite else (_XLA, "xla")
    install = f"pip install . './plugins/engine-neuron[{extra}]' {_INDEX}"
    for name in (stack, _COMPILER):
        if _is_real(host, name):
            continue
        if placeholders := [n for n in _ON_PYPI if n in host.packages and not _is_real(host, n)]:
            first = placeholders[0]
            return _CHIP.unfit(
                f"{first} {host.packages[first]} is PyPI's empty placeholder, not the SDK",
                f"pip uninstall -y {' '.join(placeholders)} && {install}",
            )
        return _CHIP.unfit(f"{name}, of the SDK for {kind.name}, is not installed", install)
    libraries = "sudo apt install aws-neuronx-runtime-lib aws-neuronx-collectives"
    return _CHIP.check_torch_release(host, stack) or Probe(
        status=Status.READY,
        devices=devices,
        priority=100,
        imports={stack.replace("-", "_"): f"{libraries} && {install}"},
        import_environ={
            # Without these two, torch-xla looks for a device, and asks a cloud's metadata address.
            "PJRT_DEVICE": "CPU",
            "TPU_SKIP_MDS_QUERY": "1",
            "PATH": search_path(host.environ),
        },
    )


def _is_real(host: Host, name: str) -> bool:
    """PyPI holds the SDK's names with packages of version 0.0.1 or 1.0 that only raise."""
    placeholder = name in _ON_PYPI and host.packages.get(name, "").startswith(("0.", "1.0"))
    return name in host.packages and not placeholder


def _kind(host: Host) -> _Kind:
    """An instance has chips of one kind."""
    files = host.glob(f"{_SYSFS}/neuron*/info/architecture/device_name")
    name = (host.read(files[0]) or "").strip() if files else ""
    known = [kind for kind in _KINDS if kind.name == name] or [kind for _, kind in _cards(host)]
    if known:
        return known[0]
    # `core_count` is readable by root alone.
    cores = len(host.glob(f"{_SYSFS}/neuron0/neuron_core[0-9]*"))
    return _Kind(name or "Neuron", name.lower(), cores or 2, 0)


def _cards(host: Host) -> list[tuple[sdk.PciDevice, _Kind]]:
    """EC2's network and disk devices have the same vendor id."""
    cards = sdk.pci_devices(host, "1d0f")
    return [(card, kind) for card in cards for kind in _KINDS if card.id in kind.pci_ids]


def _numbers(host: Host, prefix: str) -> list[int]:
    endings = (path.removeprefix(prefix) for path in host.glob(f"{prefix}*"))
    return sorted(int(ending) for ending in endings if ending.isdecimal())
