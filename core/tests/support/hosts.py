"""Mock hosts, and the diagnoses that every accelerator's probe must give on them."""

import os
import re
import shutil
from dataclasses import replace

import pytest

from engine import PlatformError
from engine.contract import Host, Status
from engine.platforms.discovery import plugin_named
from engine.platforms.hardware import missing_plugins
from engine.platforms.probing import probe_all
from engine.platforms.selection import select_platform

from support.plugins import HAS_NATIVE


class Machine:
    """Its user owns no file, and is in the group that the files have."""

    def __init__(self, root):
        self.root, self.group = root, root.stat().st_gid
        self.host = Host(root=root, uid=os.geteuid() + 1, gids=frozenset({self.group}))

    def write(self, path, text="", mode=0o660):
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(mode)
        return self

    def remove(self, *paths):
        for path in paths:
            file = self.root / path.lstrip("/")
            shutil.rmtree(file) if file.is_dir() else file.unlink()
        return self

    def pci(self, vendor, device, kind, driver="", bus=1):
        folder = f"/sys/bus/pci/devices/0000:{bus:02x}:00.0"
        for name, value in {"vendor": vendor, "device": device, "class": kind}.items():
            self.write(f"{folder}/{name}", f"0x{value}\n")
        return self.write(f"{folder}/uevent", f"DRIVER={driver}\n" if driver else "")

    def env(self, **values):
        self.host = replace(self.host, environ=_updated(self.host.environ, values))
        return self

    def packages(self, **versions):
        named = {name.replace("_", "-"): version for name, version in versions.items()}
        self.host = replace(self.host, packages=_updated(self.host.packages, named))
        return self


def _updated(old, new):
    return {key: value for key, value in {**old, **new}.items() if value is not None}


class AcceleratorCases:
    """A plugin's test class derives from this, and describes its hardware."""

    platform: str
    card: tuple[str, str, str]
    """The PCI vendor, id and class."""
    node: str
    variable: str
    resource = "gpu"
    driver_fix: str
    apptainer_fix: str
    docker_fix: str
    kubernetes_fix: str

    def equip(self, machine):
        """Make it a healthy host with two devices or more."""
        raise NotImplementedError

    @pytest.fixture
    def empty(self, tmp_path_factory):
        return Machine(tmp_path_factory.mktemp("host")).packages(torch="2.13.0+cpu")

    @pytest.fixture
    def healthy(self, tmp_path_factory):
        machine = Machine(tmp_path_factory.mktemp("host"))
        self.equip(machine)
        return machine

    def probe(self, machine):
        return probe_all(machine.host, [plugin_named(self.platform)])[0].probe

    def indices(self, machine):
        probe = self.probe(machine)
        assert probe.status is Status.READY, probe
        return [device.index for device in probe.devices]

    def refused(self, machine, reason, remedy):
        """The probe says so, and so does the error of automatic selection."""
        probe = self.probe(machine)
        assert probe.status is Status.UNUSABLE, probe
        assert re.search(reason, probe.reason), probe.reason
        assert re.search(remedy, probe.remedy), probe.remedy
        with pytest.raises(PlatformError) as raised:
            select_platform(machine.host)
        assert ("--platform cpu" in str(raised.value)) == ("torch" in machine.host.packages)
        assert probe.reason in str(raised.value) and probe.remedy in str(raised.value)
        return probe

    def ignored(self, machine, reason):
        probe = self.probe(machine)
        assert probe.status is Status.ABSENT and probe.remedy, probe
        assert re.search(reason, probe.reason), probe.reason
        assert select_platform(machine.host).name == ("native" if HAS_NATIVE else "cpu")
        return probe

    def test_a_healthy_host_is_selected_also_in_a_job_or_a_container(self, healthy):
        assert select_platform(healthy.host).name == self.platform
        healthy.env(SLURM_JOB_ID="7", APPTAINER_NAME="a.sif")
        assert select_platform(healthy.host).probe.priority == 100

    def test_an_empty_host_names_the_path(self, empty):
        self.ignored(empty, "/dev/")

    @pytest.mark.parametrize(("tool", "flag"), [("sbatch", "--gres={}:1"), ("qsub", "n{}s=1")])
    def test_login_node(self, empty, tool, flag):
        empty.write(f"/opt/batch/{tool}").env(PATH="/opt/batch")
        self.refused(empty, f"login node: {tool}", f"{tool} .*{flag.format(self.resource)}")

    @pytest.mark.parametrize("sign", ["APPTAINER_CONTAINER", "SINGULARITY_NAME", "/.singularity.d"])
    def test_container_on_a_login_node(self, empty, sign):
        empty.write(sign) if sign.startswith("/") else empty.env(**{sign: "a.sif"})
        self.refused(empty, "login node", f"sbatch .*{self.apptainer_fix}")

    @pytest.mark.parametrize(("job", "fix"), [("SLURM_JOB_ID", "--gres="), ("PBS_JOBID", "qsub")])
    def test_job_without_accelerators(self, empty, healthy, job, fix):
        for machine in (empty, healthy.env(**{self.variable: ""})):
            machine.env(**{job: "7", "SLURM_GPUS_ON_NODE": "0"})
            self.refused(machine, f"^this .* job .{job}=7.* no device", f"^ask for one: .*{fix}")

    def test_shell_of_an_allocation_that_is_elsewhere(self, empty):
        self.refused(empty.env(SLURM_JOB_ID="7", SLURM_GPUS="1"), "SLURM_GPUS=1", "srun")

    def test_a_job_with_devices_is_not_blamed(self, healthy):
        healthy.env(SLURM_JOB_ID="7", SLURM_JOB_GPUS="0", **{self.variable: ""})
        self.refused(healthy, f"^{self.variable}=", "^unset")

    def test_missing_software_is_not_blamed_on_the_job(self, healthy):
        self.refused(healthy.env(SLURM_JOB_ID="7").packages(torch=None), "torch", "^pip install")

    def test_no_driver(self, empty):
        self.refused(empty.pci(*self.card), "0000:01:00.0 .*driver is not loaded", self.driver_fix)

    def test_a_card_for_a_virtual_machine_does_not_count(self, empty):
        self.ignored(empty.pci(*self.card, driver="vfio-pci"), "no .* was found")

    @pytest.mark.parametrize("kind", ["Apptainer", "Docker", "Kubernetes"])
    def test_container_without_the_node(self, healthy, kind):
        signs = {"Apptainer": "/.singularity.d", "Kubernetes": "/var/run/secrets/kubernetes.io"}
        healthy.remove("/dev").write("/.dockerenv").write(signs.get(kind, "/.dockerenv"))
        self.refused(
            healthy, f"{self.node}.* {kind} container", getattr(self, f"{kind.lower()}_fix")
        )

    def test_node_not_accessible(self, healthy):
        # Also hidden, and with no torch: only the first thing to fix is reported.
        healthy.env(**{self.variable: ""}).packages(torch=None)
        healthy.host = replace(healthy.host, gids=frozenset({70001, 70002}))
        reason = f"^permission .* group {healthy.group}, .* groups 70001, 70002$"
        self.refused(healthy, reason, f"usermod -aG {healthy.group} ")
        self.refused(healthy.write("/.dockerenv"), reason, f"--group-add {healthy.group} ")

    @pytest.mark.parametrize(("value", "shown"), [("", "'' .empty"), ("99", "99"), ("-1", "-1")])
    def test_devices_hidden(self, healthy, value, shown):
        healthy.env(**{self.variable: value}).packages(torch=None)
        self.refused(healthy, f"{self.variable}={shown}", f"^unset {self.variable}$")

    def test_some_devices_visible(self, healthy):
        assert self.indices(healthy.env(**{self.variable: "1"})) == [1]

    def test_wsl_without_this_vendor(self, empty):
        probe = self.ignored(empty.write("/dev/dxg"), "no .* was found")
        assert "/dev/kfd" not in probe.reason and "modprobe" not in probe.remedy

    def test_hardware_without_its_plugin(self, healthy, empty):
        for machine in (healthy, empty.pci(*self.card)):
            [missing] = missing_plugins(machine.host, installed=["cpu"])
            assert f"pip install . ./plugins/engine-{self.platform}" in missing.remedy
            assert not missing_plugins(machine.host, installed=[self.platform])

    def sdk_error(self, machine, module):
        """With an SDK whose import fails as the loader does."""
        machine.write(f"/site/{module}.py", "raise ImportError('libx.so: cannot open')")
        machine.host = replace(machine.host, python_path=(machine.root / "site",))
        return machine, f"`import {module}` fails with ImportError: libx.so: cannot open"


def neuron_host(machine, chip, count):
    for number in range(count):
        folder = f"/sys/devices/virtual/neuron_device/neuron{number}"
        machine.write(f"{folder}/info/architecture/device_name", chip).write(f"/dev/neuron{number}")
    if chip == "Trainium2":
        return machine.packages(torch="2.11.0", libtorch_neuronx_lite="2.11.0", neuronx_cc="2.27.0")
    return machine.packages(torch="2.9.1", torch_neuronx="2.9.0.2.15.32035", neuronx_cc="2.27.0")


def atlas_a2_host(machine, count):
    for node in (
        "davinci_manager",
        "devmm_svm",
        "hisi_hdc",
        *map("davinci{}".format, range(count)),
    ):
        machine.write(f"/dev/{node}")
    machine.pci("19e5", "d802", "120000", "devdrv_device_driver")
    machine.env(ASCEND_HOME_PATH="/cann", ASCEND_OPP_PATH="/cann/opp")
    return machine.packages(torch="2.13.0+cpu", torch_npu="2.13.0")


def mi300x_host(machine, count):
    for number in range(count):
        node = f"/sys/class/kfd/kfd/topology/nodes/{number + 1}"
        facts = f"simd_count 1216\ngfx_target_version 90402\ndrm_render_minor {128 + number}\n"
        machine.write(f"{node}/properties", facts).write(f"/dev/dri/renderD{128 + number}")
        machine.write(f"{node}/mem_banks/0/properties", f"size_in_bytes {192 << 30}\n")
    return machine.write("/dev/kfd").packages(torch="2.13.0+rocm7.2", triton_rocm="3.7.1")


def h100_host(machine, count):
    for number in range(count):
        facts = f"Model: NVIDIA H100 80GB HBM3\nDevice Minor: {number}\n"
        machine.write(f"/proc/driver/nvidia/gpus/0000:{number + 1:02x}:00.0/information", facts)
        machine.write(f"/dev/nvidia{number}")
    return machine.write("/dev/nvidiactl").packages(torch="2.13.0", triton="3.7.1")


def cpu_host(machine, gibibytes):
    sizes = f"MemTotal: {gibibytes << 20} kB\nMemAvailable: {gibibytes << 20} kB\nSwapTotal: 0 kB\n"
    return machine.write("/proc/meminfo", sizes).packages(torch="2.13.0+cpu")
