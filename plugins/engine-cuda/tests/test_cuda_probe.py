"""The CUDA probe, on mock hosts."""

from dataclasses import replace

import pytest

from support.hosts import AcceleratorCases

DRIVER = "/proc/driver/nvidia"


def add_gpu(machine, bus, minor, model="NVIDIA H100", pci_id="2330"):
    machine.pci("10de", pci_id, "030200", "nvidia", bus)
    machine.write(
        f"{DRIVER}/gpus/0000:{bus:02x}:00.0/information",
        f"Model: \t\t {model}\nGPU UUID: \t GPU-{bus}abc-def\nDevice Minor: \t {minor}\n",
    )
    return machine.write("/dev/nvidiactl").write(f"/dev/nvidia{minor}")


def with_driver(machine, version):
    line = f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}  Fri Jan  3 2025\n"
    return machine.write(f"{DRIVER}/version", line)


def with_torch_for(machine, cuda):
    machine.write("/site/torch/version.py", f"cuda: Optional[str] = '{cuda}'\n")
    machine.host = replace(machine.host, python_path=(machine.root / "site",))
    return machine


class TestCuda(AcceleratorCases):
    platform = "cuda"
    card = ("10de", "2330", "030200")
    node = "/dev/nvidiactl"
    variable = "CUDA_VISIBLE_DEVICES"
    driver_fix = "modprobe nvidia"
    apptainer_fix = "--nv"
    docker_fix = "--gpus all"
    kubernetes_fix = "nvidia.com/gpu"

    def equip(self, machine):
        add_gpu(machine, 1, 5)
        add_gpu(machine, 2, 3, "NVIDIA H200")
        with_driver(machine, "580.65.06").packages(torch="2.13.0", triton="3.7.1")

    def test_devices_and_versions(self, healthy):
        probe = self.probe(healthy)
        assert [device.name for device in probe.devices] == ["NVIDIA H100", "NVIDIA H200"]
        assert probe.versions["driver"] == "580.65.06"

    def test_a_container_counts_only_its_own_gpus(self, healthy):
        [device] = self.probe(healthy.remove("/dev/nvidia5")).devices
        assert (device.index, device.name) == (0, "NVIDIA H200")

    def test_a_sandbox_that_shows_only_the_nodes(self, healthy):
        assert self.indices(healthy.remove("/proc", "/sys")) == [0, 1]
        assert self.indices(healthy.env(CUDA_VISIBLE_DEVICES="GPU-1abc")) == [0]

    @pytest.mark.parametrize(
        ("value", "indices"),
        [("1, 0", [1, 0]), ("0,7,1", [0]), ("GPU-2a", [1]), ("MIG-1234", [0])],
    )
    def test_visibility(self, healthy, value, indices):
        assert self.indices(healthy.env(CUDA_VISIBLE_DEVICES=value)) == indices

    @pytest.mark.parametrize("value", ["0,0", "GPU-9", "NoDevFiles"])
    def test_lists_that_leave_nothing(self, healthy, value):
        self.refused(healthy.env(CUDA_VISIBLE_DEVICES=value), f"={value}: ", "unset")

    @pytest.mark.parametrize(("label", "build"), [("cpu", "CPU"), ("rocm7.2", "ROCM")])
    def test_wrong_torch_build(self, healthy, label, build):
        self.refused(healthy.packages(torch=f"2.13.0+{label}"), f"a {build} build", "whl/cu130$")

    def test_a_driver_too_old_for_torch(self, healthy):
        with_torch_for(healthy, "13.0")
        self.refused(with_driver(healthy, "550.54.15"), "CUDA 13.* 580 .*550.54.15", "whl/cu126$")

    @pytest.mark.parametrize(
        ("pci_id", "driver", "wrong", "right"),
        [
            ("1d81", "580.65.06", "13.0", "12.6"),  # Titan V
            ("1db6", "575.57.08", "12.9", "12.6"),  # V100
            ("1e04", "575.57.08", "13.0", "12.6"),  # RTX 2080 Ti
            ("28f8", "575.57.08", "13.0", "12.6"),  # The last Ada
            ("2901", "575.57.08", "12.6", "12.9"),  # B200
            ("2b85", "575.57.08", "13.0", "12.9"),  # RTX 5090
            ("2b85", "580.65.06", "12.6", "13.0"),
        ],
    )
    def test_the_remedy_names_a_build_that_suits(self, empty, pci_id, driver, wrong, right):
        with_driver(add_gpu(empty, 1, 0, "Card", pci_id), driver)
        remedy = f"whl/cu{right.replace('.', '')}$"
        self.refused(empty.packages(torch=None), "torch is not installed", remedy)
        empty.packages(torch="2.13.0", triton="3.7.1")
        self.refused(with_torch_for(empty, wrong), f"built for CUDA {wrong}", remedy)
        assert self.indices(with_torch_for(empty, right)) == [0]

    def test_only_visible_gpus_decide_the_build(self, healthy):
        add_gpu(with_torch_for(healthy, "13.0"), 3, 6, "Tesla V100", "1db6")
        self.refused(healthy, "Tesla V100 .* 12.6", "whl/cu126$")
        add_gpu(healthy, 4, 7, "NVIDIA B200", "2901")
        self.refused(healthy, "both Tesla V100 and NVIDIA B200", "CUDA_VISIBLE_DEVICES")
        assert self.indices(healthy.env(CUDA_VISIBLE_DEVICES="1,3")) == [1, 3]

    def test_triton_missing_or_not_loadable(self, healthy):
        self.refused(*self.sdk_error(healthy, "triton"), "whl/cu130")
        self.refused(healthy.packages(triton=None), "Triton is not installed", "whl/cu130")

    def test_nouveau_is_a_missing_driver_on_a_server_only(self, empty):
        self.refused(empty.pci(*self.card, "nouveau"), "driver is not loaded", "modprobe nvidia")
        empty.pci("10de", "25a2", "030200", "nouveau").write("/sys/class/power_supply/BAT0/type")
        self.ignored(empty, "only drives a display")

    def test_devices_that_cannot_serve(self, empty):
        self.ignored(empty.pci("10de", "22ba", "040300"), "no NVIDIA GPU")
        self.ignored(add_gpu(empty, 1, 0, "GeForce GT 710", "128b"), "GT 710, too old")

    def test_wsl(self, empty):
        empty.write("/dev/dxg").write("/usr/lib/wsl/lib/libcuda.so.1")
        assert self.indices(empty.packages(torch="2.13.0", triton="3.7.1")) == [0]
