"""Finds Ascend NPUs from their device nodes, without loading CANN or torch-npu."""

import re
from dataclasses import replace
from itertools import pairwise, takewhile

from engine import sdk
from engine.contract import Device, Host, Probe, Status

_CONTROL_NODES = ("/dev/davinci_manager", "/dev/devmm_svm", "/dev/hisi_hdc")
_DRIVER = "/usr/local/Ascend/driver"
_NPU = sdk.Accelerator(
    name="Ascend NPU",
    driver_remedy="sudo ./Ascend-hdk-*-npu-driver_*.run --full (Huawei's installer), then reboot",
    node_remedy="sudo reboot, then check the driver with: npu-smi info",
    docker_flags=" ".join(f"--device {node}" for node in ("/dev/davinci0", *_CONTROL_NODES))
    + f" -v {_DRIVER}:{_DRIVER}:ro",
    apptainer_flags=f"--bind {','.join(('/dev/davinci0', *_CONTROL_NODES, _DRIVER))}",
    kubernetes_resource="huawei.com/Ascend910",
    scheduler_resource="npu",  # A site chooses the name. This is the usual one.
)
# By PCI id. The vendor id is also on Huawei's network cards and management chips.
_CHIPS = {"d100": "310", "d500": "310P", "d801": "910", "d802": "910B", "d803": "910_93"}
_BEFORE_ATLAS_A2 = ("310", "310P", "910")
_VARIABLE = "ASCEND_RT_VISIBLE_DEVICES"
_CANN_VARIABLES = ("ASCEND_HOME_PATH", "ASCEND_OPP_PATH")
# By the table of compatible releases in torch-npu's release notes.
_OLDEST_CANN = (8, 5)
# Its Python code, which runs when a device is opened, uses `np.float_`.
_LAST_CANN_WITHOUT_NUMPY_2 = (8, 2)
_CPU_WHEELS = "https://download.pytorch.org/whl/cpu"
_CPU_INDEX = f"--index-url {_CPU_WHEELS}"
# Left to itself, pip takes the newest torch-npu, and a CUDA build of torch that it refuses.
_INSTALL_TORCH_NPU = (
    "pip install . './plugins/engine-ascend[npu]' torch-npu==2.10.0.post4 "
    f"--extra-index-url {_CPU_WHEELS}"
)
_INSTALL_CANN = (
    "sudo ./Ascend-cann-toolkit_*.run --install (Huawei's installer), "
    "then: source /usr/local/Ascend/ascend-toolkit/set_env.sh"
)


def probe(host: Host) -> Probe:
    found = _diagnose(host)
    if found.status is Status.ABSENT and _breaks_torch(host):
        found = replace(
            found,
            reason=f"{found.reason}. torch-npu is installed all the same, "
            "and without CANN it makes `import torch` fail",
            remedy=f"{found.remedy}. To run without one: pip uninstall torch-npu, "
            "or: export TORCH_DEVICE_BACKEND_AUTOLOAD=0",
        )
    return replace(found, versions=_versions(host))


def _diagnose(host: Host) -> Probe:
    cards = [card for card in sdk.pci_devices(host, "19e5") if card.id in _CHIPS]
    nodes = [node for node in host.glob("/dev/davinci*") if re.fullmatch(r"\D+\d+", node)]
    if not nodes and not host.exists(_CONTROL_NODES[0]):
        if not cards:
            return _NPU.absent(host, "there is no /dev/davinci0, and none in /sys/bus/pci/devices")
        if not (cards[0].driver or host.exists(_DRIVER) or host.glob("/sys/module/drv_*")):
            return _NPU.without_driver(host, cards[0].path, _DRIVER)
    if failure := _NPU.check_nodes(host, _CONTROL_NODES, nodes or ["/dev/davinci0"]):
        return failure
    chip = _CHIPS[cards[0].id] if cards else ""
    if chip in _BEFORE_ATLAS_A2:
        return _NPU.unfit(
            f"{cards[0].path} is an Ascend {chip}, which lacks the operators that this plugin uses",
            "use an Atlas A2 or A3 machine",
        )
    # The runtime numbers from 0, also in a container that holds only davinci7.
    count = sum(map(host.can_open, nodes))
    if not (indices := _visible(host.environ.get(_VARIABLE), count)):
        problem = f"every NPU is hidden (it takes ascending numbers from 0 to {count - 1})"
        return _NPU.hidden(host, [_VARIABLE], problem)
    npu = Device(name=f"Ascend {chip or 'NPU'}", architecture=chip.lower())
    devices = tuple(replace(npu, index=index) for index in indices)
    if failure := _check_software(host):
        return replace(failure, known_devices=devices)
    return Probe(
        status=Status.READY,
        devices=devices,
        priority=100,
        imports={"torch_npu": _cann_remedy(host)},
    )


def _visible(listing: str | None, count: int) -> list[int]:
    """Reading stops at a stray character or an id out of range. Ids out of order hide all."""
    if listing is None:
        return list(range(count))
    entries = takewhile(bool, re.split(r"[^\d,]", listing)[0].split(","))
    indices = list(takewhile(lambda index: index < count, map(int, entries)))
    return indices if all(a < b for a, b in pairwise(indices)) else []


def _check_software(host: Host) -> Probe | None:
    if unset := [name for name in _CANN_VARIABLES if not host.environ.get(name)]:
        state = "is not set up" if _setup_script(host) else "is not in /usr/local/Ascend"
        effect = ", and so torch-npu makes `import torch` fail" if _breaks_torch(host) else ""
        return _NPU.unfit(f"CANN {state}: {unset[0]} is not set{effect}", _cann_remedy(host))
    if failure := _check_cann_release(host):
        return failure
    if "torch-npu" not in host.packages:
        return _NPU.unfit("torch-npu is not installed", _INSTALL_TORCH_NPU)
    if failure := _NPU.check_torch_release(host, "torch-npu", _CPU_INDEX):
        return failure
    if (build := sdk.torch_build(host)) != "cpu":
        torch = host.packages["torch"]
        return _NPU.unfit(
            f"torch {torch} is a {str(build).upper()} build, but torch-npu needs the CPU build",
            f"pip install --force-reinstall torch=={torch.partition('+')[0]} {_CPU_INDEX}",
        )
    return None


def _check_cann_release(host: Host) -> Probe | None:
    cann = _versions(host).get("cann", "")
    found = re.match(r"(\d+)\.(\d+)", cann)
    if not found or (release := (int(found[1]), int(found[2]))) >= _OLDEST_CANN:
        return None
    reason = f"CANN {cann} is older than 8.5, the oldest for torch-npu 2.9 and later"
    if release <= _LAST_CANN_WITHOUT_NUMPY_2:
        reason += "; it also fails with error 500001 on numpy 2, which the engine needs"
    return _NPU.unfit(reason, f"install CANN 9.1 and its operator package: {_INSTALL_CANN}")


def _breaks_torch(host: Host) -> bool:
    """torch imports torch-npu by itself, through an entry point."""
    autoload = host.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1"
    return "torch-npu" in host.packages and autoload and not host.environ.get(_CANN_VARIABLES[0])


def _setup_script(host: Host) -> str | None:
    folders = ("/usr/local/Ascend", f"{host.environ.get('HOME', '')}/Ascend")
    names = ("cann", "ascend-toolkit", "ascend-toolkit/latest")
    scripts = (f"{folder}/{name}/set_env.sh" for folder in folders for name in names)
    return next(filter(host.exists, scripts), None)


def _cann_remedy(host: Host) -> str:
    return f"source {script}" if (script := _setup_script(host)) else _INSTALL_CANN


def _versions(host: Host) -> dict[str, str]:
    toolkit = host.environ.get(_CANN_VARIABLES[0]) or "/usr/local/Ascend/ascend-toolkit/latest"
    files = {
        "driver": [f"{_DRIVER}/version.info"],
        "cann": host.glob(f"{toolkit}/*-linux/ascend_toolkit_install.info"),
    }
    versions = {
        name: line[1]
        for name, paths in files.items()
        for path in paths
        if (line := re.search(r"(?im)^version=(\S+)", host.read(path) or ""))
    }
    return versions | {n: host.packages[n] for n in ("torch", "torch-npu") if n in host.packages}
