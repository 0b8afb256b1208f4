from pathlib import Path

from engine.contract import Host, Status
from engine_conformance import conformance_test

from engine_frozen11_numpy import engine_platform

# Builds the wheel and checks it. On a machine with the device, add the tier "device".
test_conformance = conformance_test(Path(__file__).parents[1], tiers=["static", "simulated"])


def test_a_host_without_the_device_is_told_the_remedy(tmp_path):
    probe = engine_platform().probe(Host(root=tmp_path))
    assert probe.status is Status.ABSENT
    assert probe.remedy == "export FROZEN11_NUMPY_PRETEND=1"


def test_a_host_with_the_device_is_ready(tmp_path):
    probe = engine_platform().probe(Host(root=tmp_path, environ={"FROZEN11_NUMPY_PRETEND": "1"}))
    assert probe.status is Status.READY
