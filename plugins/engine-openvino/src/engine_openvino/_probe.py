"""The CPU's kind and any Intel GPUs, read from the host's files."""

import re
from enum import StrEnum

from engine import sdk
from engine.contract import Device, Host, Probe, Status

_PACKAGES = ("openvino", "torch")


class Cpu(StrEnum):
    """What decides OpenVINO's kernels. It is the `architecture` of the probe's first device."""

    AMX = "amx"
    AVX512_BF16 = "avx512_bf16"
    VNNI = "vnni"
    X86 = "x86-64"
    SVE = "sve"


# The first of these flags that /proc/cpuinfo has gives the kind.
_X86_FLAGS = {
    "amx_bf16": Cpu.AMX,
    "avx512_bf16": Cpu.AVX512_BF16,
    "avx512_vnni": Cpu.VNNI,
    "avx_vnni": Cpu.VNNI,
}


def probe_host(host: Host) -> Probe:
    if (cpu := _cpu(host)) is None:
        return Probe(
            status=Status.ABSENT,
            reason="on Arm, OpenVINO's PagedAttention needs SVE, which /proc/cpuinfo does not list",
            remedy="give --platform native (the plugin engine-native) or --platform cpu",
        )
    for package in _PACKAGES:
        if package not in host.packages:
            return Probe(
                status=Status.UNUSABLE,
                reason=f"{package} is not installed",
                remedy=f"pip install {package}",
            )
    return Probe(
        status=Status.READY,
        devices=(Device(name="CPU", architecture=cpu.value), *_gpus(host)),
        versions={package: host.packages[package] for package in _PACKAGES},
        # On Arm everything is float32, which takes twice the memory that `cpu` needs.
        priority=-1 if cpu is Cpu.SVE else 10,
    )


def cpu_of(probe: Probe) -> Cpu:
    return Cpu(probe.devices[0].architecture)


def _cpu(host: Host) -> Cpu | None:
    """None for an Arm CPU without SVE."""
    cpuinfo = host.read("/proc/cpuinfo") or ""
    line = re.search(r"^(flags|Features)\s*:(.*)", cpuinfo, re.MULTILINE)
    label, flags = (line[1], line[2].split()) if line else ("", [])
    if label == "Features" or _has_arm_wheel(host):
        return Cpu.SVE if "sve" in flags else None
    return next((cpu for flag, cpu in _X86_FLAGS.items() if flag in flags), Cpu.X86)


def _has_arm_wheel(host: Host) -> bool:
    """For when /proc/cpuinfo is missing, or describes the host of an emulator."""
    library = "openvino/libs/*openvino_arm_cpu_plugin*"
    return any(Host(root=folder).glob(library) for folder in host.python_path)


def _gpus(host: Host) -> list[Device]:
    """Only OpenVINO can tell their numbers, so the worker lists them again."""
    gpus: list[Device] = []
    for card in sdk.pci_devices(host, "8086"):
        nodes = (path.rpartition("/")[2] for path in host.glob(f"{card.path}/drm/renderD*"))
        if any(host.can_open(f"/dev/dri/{node}") for node in nodes):
            gpus.append(Device(name=f"Intel GPU 8086:{card.id}", index=len(gpus)))
    return gpus
