"""The Neuron probe, on mock hosts."""

import pytest

from support.hosts import AcceleratorCases

SYSFS = "/sys/devices/virtual/neuron_device"
INDEX = "pip.repos.neuron.amazonaws.com"


def with_chips(machine, name):
    for number in range(2):
        machine.write(f"{SYSFS}/neuron{number}/info/architecture/device_name", f"{name}\n")
        machine.write(f"/dev/neuron{number}")
    return machine


class TestNeuron(AcceleratorCases):
    platform = "neuron"
    card = ("1d0f", "7264", "088000")
    node = "/dev/neuron0"
    variable = "NEURON_RT_VISIBLE_CORES"
    resource = "neuron"
    driver_fix = "aws-neuronx-dkms"
    apptainer_fix = "--bind /dev/neuron0"
    docker_fix = "--device /dev/neuron0"
    kubernetes_fix = "aws.amazon.com/neuron"

    def equip(self, machine):
        with_chips(machine, "Inferentia2")
        machine.packages(torch="2.9.1", torch_neuronx="2.9.0.2.15.32035", neuronx_cc="2.27.5334.0")

    @pytest.mark.parametrize(
        ("name", "pairing", "cores", "architecture", "gibibytes"),
        [
            ("Inferentia2", None, 4, "inf2", 16),
            ("Trainium1", "2", 4, "trn1", 16),
            ("Trainium2", None, 8, "trn2", 24),
            ("Trainium2", "1", 16, "trn2", 12),
        ],
    )
    def test_a_device_for_each_core(self, healthy, name, pairing, cores, architecture, gibibytes):
        probe = self.probe(with_chips(healthy, name).env(NEURON_LOGICAL_NC_CONFIG=pairing))
        assert [(d.index, d.architecture, d.memory_bytes) for d in probe.devices] == [
            (index, architecture, gibibytes << 30) for index in range(cores)
        ]
        assert probe.versions["torch-neuronx"] == "2.9.0.2.15.32035"

    def test_a_container_counts_only_its_own_cores(self, healthy):
        assert self.indices(healthy.remove("/dev/neuron0")) == [0, 1]

    @pytest.mark.parametrize(
        ("visible", "count", "indices"),
        [
            ("1-3", None, [1, 2, 3]),
            ("2,3", "1", [2, 3]),
            (None, "2", [0, 1]),
            (None, "0", range(4)),
        ],
    )
    def test_visibility(self, healthy, visible, count, indices):
        healthy.env(NEURON_RT_VISIBLE_CORES=visible, NEURON_RT_NUM_CORES=count)
        assert self.indices(healthy) == list(indices)

    def test_more_cores_than_there_are(self, healthy):
        self.refused(
            healthy.env(NEURON_RT_NUM_CORES="5"), "NUM_CORES=5.*0-3", "unset NEURON_RT_NUM"
        )

    def test_ec2s_other_devices_do_not_count(self, empty):
        empty.pci("1d0f", "ec20", "020000", "ena").pci("1d0f", "8061", "010802", "nvme", bus=2)
        self.ignored(empty, "no AWS Neuron chip")

    def test_inferentia_1(self, healthy):
        self.refused(with_chips(healthy, "Inferentia"), "Inferentia 1", "inf2")

    def test_an_unnamed_chip_is_checked_for_the_stack_that_its_worker_takes(self, healthy):
        with_chips(healthy, "Future").packages(libtorch_neuronx_lite="2.9.0")
        assert list(self.probe(healthy).imports) == ["libtorch_neuronx_lite"]

    def test_the_sdk_to_install_depends_on_the_chip(self, healthy):
        healthy.packages(torch_neuronx=None, libtorch_neuronx_lite="2.12.0")
        self.refused(healthy, "torch-neuronx.* not installed", rf"\[xla\].*{INDEX}")
        assert self.indices(with_chips(healthy, "Trainium2").packages(torch="2.12.0"))
        healthy.packages(libtorch_neuronx_lite=None)
        self.refused(healthy, "libtorch-neuronx-lite.* not installed", rf"\[lite\].*{INDEX}")

    @pytest.mark.parametrize("fake", [("torch-neuronx", "1.0"), ("neuronx-cc", "1.0.post1")])
    def test_placeholder(self, healthy, fake):
        healthy.packages(**dict([fake]))
        probe = self.refused(healthy, f"{fake[0]} .*placeholder", f"-y {fake[0]} && .*{INDEX}")
        assert fake[0] not in probe.versions

    def test_the_placeholder_of_the_lite_stack(self, healthy):
        with_chips(healthy, "Trainium2").packages(libtorch_neuronx_lite="0.0.1")
        assert list(self.probe(healthy).imports) == ["torch_neuronx"]
        healthy.packages(torch_neuronx=None)
        name = "libtorch-neuronx-lite"
        probe = self.refused(healthy, f"{name} 0.0.1 .*placeholder", rf"-y {name} && .*\[lite\]")
        assert name not in probe.versions

    @pytest.mark.parametrize("lacking", [{"torch_neuronx": None}, {"torch": "2.13.0"}])
    def test_the_cores_are_known_before_the_sdk_works(self, healthy, lacking):
        ready = self.probe(healthy)
        probe = self.probe(healthy.packages(**lacking))
        assert not probe.devices and probe.known_devices == ready.devices

    def test_sdk_not_loadable(self, healthy):
        self.refused(*self.sdk_error(healthy, "torch_neuronx"), "aws-neuronx-runtime-lib")

    def test_wrong_torch(self, healthy):
        self.refused(healthy.packages(torch="2.13.0"), "needs torch 2.9", r"'torch==2\.9\.\*'")
