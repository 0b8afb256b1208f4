"""The Ascend probe, on mock hosts."""

import pytest

from support.hosts import AcceleratorCases

TOOLKIT = "/usr/local/Ascend/ascend-toolkit"
CANN_INFO = f"{TOOLKIT}/latest/aarch64-linux/ascend_toolkit_install.info"


class TestAscend(AcceleratorCases):
    platform = "ascend"
    card = ("19e5", "d802", "120000")
    node = "/dev/davinci_manager"
    variable = "ASCEND_RT_VISIBLE_DEVICES"
    resource = "npu"
    driver_fix = "npu-driver"
    apptainer_fix = "--bind /dev/davinci0,/dev/davinci_manager"
    docker_fix = "--device /dev/davinci0 --device /dev/davinci_manager"
    kubernetes_fix = "huawei.com/Ascend910"

    def equip(self, machine):
        for node in ("davinci6", "davinci7", "davinci_manager", "devmm_svm", "hisi_hdc"):
            machine.write(f"/dev/{node}")
        machine.pci(*self.card, "devdrv_device_driver").write(f"{TOOLKIT}/set_env.sh")
        machine.write("/usr/local/Ascend/driver/version.info", "Version=25.2.0\n")
        machine.write(CANN_INFO, "version=9.1.0")
        machine.env(ASCEND_HOME_PATH=f"{TOOLKIT}/latest", ASCEND_OPP_PATH=f"{TOOLKIT}/latest/opp")
        machine.packages(torch="2.13.0+cpu", torch_npu="2.13.0")

    def test_devices_and_versions(self, healthy):
        probe = self.probe(healthy)
        assert [(d.index, d.name) for d in probe.devices] == [(i, "Ascend 910B") for i in (0, 1)]
        assert (probe.versions["driver"], probe.versions["cann"]) == ("25.2.0", "9.1.0")

    @pytest.mark.parametrize(("value", "indices"), [("0,1", [0, 1]), ("0, 1", [0]), ("1,7", [1])])
    def test_visibility(self, healthy, value, indices):
        assert self.indices(healthy.env(ASCEND_RT_VISIBLE_DEVICES=value)) == indices

    def test_ids_must_ascend(self, healthy):
        self.refused(healthy.env(ASCEND_RT_VISIBLE_DEVICES="1,0"), "=1,0: .*ascending", "unset")

    def test_the_manager_is_not_a_device(self, healthy):
        healthy.remove("/dev/davinci6", "/dev/davinci7")
        self.refused(healthy, "no /dev/davinci0", "npu-smi")

    def test_huaweis_other_devices_do_not_count(self, empty):
        self.ignored(empty.pci("19e5", "1711", "030000"), "no Ascend NPU")

    def test_an_older_chip(self, healthy):
        self.refused(healthy.pci("19e5", "d500", "120000"), "Ascend 310P", "Atlas A2")

    def test_cann_not_sourced_or_missing(self, healthy):
        healthy.env(ASCEND_HOME_PATH=None)
        reason = "ASCEND_HOME_PATH is not set.*`import torch` fail"
        self.refused(healthy, reason, f"^source {TOOLKIT}/set_env.sh$")
        self.refused(healthy.remove(TOOLKIT), "CANN is not in /usr/local", "Ascend-cann-toolkit")

    def test_torch_npu_missing_or_not_loadable(self, healthy):
        self.refused(*self.sdk_error(healthy, "torch_npu"), f"^source {TOOLKIT}/set_env.sh$")
        self.refused(healthy.packages(torch_npu=None), "torch-npu is not", r"ascend\[npu\]")

    def test_torch_npu_on_a_machine_without_an_npu(self, empty):
        probe = self.ignored(empty.packages(torch_npu="2.13.0"), "`import torch` fail")
        assert "pip uninstall torch-npu" in probe.remedy
        self.ignored(empty.env(TORCH_DEVICE_BACKEND_AUTOLOAD="0"), "pci/devices$")

    @pytest.mark.parametrize(
        ("torch", "reason"), [("2.13.0", "CUDA build"), ("2.12.0+cpu", "needs torch 2.13")]
    )
    def test_wrong_torch(self, healthy, torch, reason):
        self.refused(healthy.packages(torch=torch), reason, "torch==2.13.*whl/cpu$")

    @pytest.mark.parametrize(
        ("cann", "reason"),
        [("8.2.RC1", "CANN 8.2.RC1 is older than 8.5.* 500001 on numpy 2"), ("8.3.RC2", "later$")],
    )
    def test_a_cann_that_is_too_old(self, healthy, cann, reason):
        healthy.write(CANN_INFO, f"package_name=Ascend-cann-toolkit\nversion={cann}\n")
        assert len(self.refused(healthy, reason, "^install CANN 9.1").known_devices) == 2

    @pytest.mark.parametrize("cann", ["8.5.0", "9.0.0.beta1", "10.0", "unknown"])
    def test_a_cann_that_is_not_known_to_fail(self, healthy, cann):
        assert self.indices(healthy.write(CANN_INFO, f"version={cann}\n")) == [0, 1]
