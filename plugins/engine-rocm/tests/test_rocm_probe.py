"""The ROCm probe, on mock hosts."""

from dataclasses import replace

import pytest

from engine import sdk
from engine.contract import Device

from support.hosts import AcceleratorCases

NODES = "/sys/class/kfd/kfd/topology/nodes"


def add_gpu(machine, number, version=90402):
    machine.write(f"{NODES}/0/properties", "cpu_cores_count 64\nsimd_count 0\n")
    machine.write(
        f"{NODES}/{number}/properties",
        f"simd_count 1216\ngfx_target_version {version}\ndrm_render_minor {127 + number}\n"
        f"local_mem_size 0\nunique_id {0xAB00000000000000 + number}\n",
    )
    machine.write(f"{NODES}/{number}/mem_banks/0/properties", f"size_in_bytes {192 << 30}\n")
    return machine.write("/dev/kfd").write(f"/dev/dri/renderD{127 + number}")


def with_rocm_torch(machine):
    return machine.packages(torch="2.13.0+rocm7.2", triton_rocm="3.7.1")


class TestRocm(AcceleratorCases):
    platform = "rocm"
    card = ("1002", "74a1", "120000")
    node = "/dev/kfd"
    variable = "ROCR_VISIBLE_DEVICES"
    driver_fix = "modprobe amdgpu"
    apptainer_fix = "--rocm"
    docker_fix = "--device /dev/kfd --device /dev/dri"
    kubernetes_fix = "amd.com/gpu"

    def equip(self, machine):
        add_gpu(machine, 2)
        add_gpu(machine, 10, 90010)
        with_rocm_torch(machine).write("/opt/rocm/.info/version", "7.2.0\n")

    def test_devices_and_versions(self, healthy):
        probe = self.probe(healthy)
        assert probe.devices == tuple(
            Device(name=f"AMD {name}", index=index, architecture=name, memory_bytes=192 << 30)
            for index, name in enumerate(["gfx942", "gfx90a"])
        )
        assert probe.versions["rocm"] == "7.2.0"

    def test_a_container_counts_only_its_own_gpus(self, healthy):
        [device] = self.probe(healthy.remove("/dev/dri/renderD129")).devices
        assert (device.index, device.architecture) == (0, "gfx90a")

    def test_gpus_that_the_kernel_withholds(self, healthy):
        healthy.pci(*self.card).remove(f"{NODES}/2/properties", f"{NODES}/10/properties")
        self.refused(healthy, "does not show it", "dmesg")
        self.refused(healthy.env(SLURM_JOB_ID="7"), "granted no device", "--gres=gpu:1")

    @pytest.mark.parametrize(
        ("environ", "indices"),
        [
            ({"ROCR_VISIBLE_DEVICES": "1,0"}, [1, 0]),
            ({"ROCR_VISIBLE_DEVICES": "0,x,1"}, [0]),
            ({"ROCR_VISIBLE_DEVICES": "0,0,1"}, [0]),
            ({"ROCR_VISIBLE_DEVICES": "GPU-ab0000000000000a"}, [1]),
            ({"ROCR_VISIBLE_DEVICES": "1", "HIP_VISIBLE_DEVICES": "0"}, [1]),
            ({"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0"}, [1]),
            ({"GPU_DEVICE_ORDINAL": "1"}, [1]),
        ],
    )
    def test_visibility(self, healthy, environ, indices):
        assert self.indices(healthy.env(**environ)) == indices

    @pytest.mark.parametrize(("name", "value"), [("CUDA", "1"), ("HIP", "1"), ("HIP", "0,1")])
    def test_filtered_twice(self, healthy, name, value):
        second = f"{name}_VISIBLE_DEVICES"
        healthy.env(SLURM_JOB_ID="7", ROCR_VISIBLE_DEVICES="1", **{second: value})
        reason = f"^ROCR_VISIBLE_DEVICES=1, {second}={value}: .*twice"
        unset = "unset CUDA_VISIBLE_DEVICES; " if name == "CUDA" else ""
        self.refused(healthy, reason, f"^{unset}export HIP_VISIBLE_DEVICES=0$")

    def test_the_remedy_for_two_filters_keeps_each_gpu(self, healthy):
        healthy.env(ROCR_VISIBLE_DEVICES="1,0", HIP_VISIBLE_DEVICES="2,3")
        self.refused(healthy, "twice", "^export HIP_VISIBLE_DEVICES=0,1$")
        assert self.indices(healthy.env(HIP_VISIBLE_DEVICES="0,1")) == [1, 0]

    @pytest.mark.parametrize(("torch", "build"), [("2.13.0+cpu", "CPU"), ("2.13.0", "CUDA")])
    def test_wrong_torch_build(self, healthy, torch, build):
        self.refused(healthy.packages(torch=torch), f"is a {build} build", "whl/rocm7.2$")

    def test_an_unlabelled_torch_is_told_by_its_source(self, healthy):
        source = "cuda: Optional[str] = None\nhip: Optional[str] = '7.2.1'\n"
        healthy.packages(torch="2.13.0").write("/site/torch/version.py", source)
        host = replace(healthy.host, python_path=(healthy.root / "site",))
        assert sdk.torch_build(host) == "rocm"
        healthy.write("/site/torch/version.py", source.replace("'7.2.1'", "None"))
        assert sdk.torch_build(host) == "cpu"

    def test_triton_missing_or_not_loadable(self, healthy):
        self.refused(*self.sdk_error(healthy, "triton"), "whl/rocm")
        self.refused(healthy.packages(triton_rocm=None), "Triton.* not installed", "whl/rocm")

    def test_a_laptop_runs_on_its_cpu_unless_it_is_set_up_for_rocm(self, empty):
        add_gpu(empty, 1, 110003).pci("1002", "15bf", "030000", "amdgpu")
        self.ignored(empty, "integrated.*CPU build")
        probe = self.probe(with_rocm_torch(empty).env(HSA_OVERRIDE_GFX_VERSION="11.0.2"))
        assert [device.architecture for device in probe.devices] == ["gfx1102"]

    def test_a_gpu_that_rocm_does_not_serve(self, empty):
        self.ignored(empty.pci("1002", "6779", "030000", "radeon"), "no AMD GPU")
        self.ignored(add_gpu(empty, 1, 90012), "gfx90c, too old")

    def test_an_integrated_gpu_beside_a_card_is_left_out(self, healthy):
        assert self.indices(add_gpu(healthy, 1, 100306)) == [1, 2]

    def test_wsl(self, empty):
        empty.write("/dev/dxg").write("/opt/rocm/.info/version", "7.2.0")
        self.refused(empty, "CPU build", "whl/rocm")
        assert self.indices(with_rocm_torch(empty)) == [0]
