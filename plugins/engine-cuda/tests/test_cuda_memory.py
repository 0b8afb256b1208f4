"""A GPU's memory by its name."""

import pytest

from engine.contract import Device
from engine_cuda._memory import nominal_bytes


@pytest.mark.parametrize(
    ("names", "gibibytes"),
    [
        (["NVIDIA H100 80GB HBM3"] * 2, 80),
        (["NVIDIA A100-SXM4-40GB"], 40),
        (["Tesla V100-PCIE-32GB"], 32),
        (["NVIDIA H100 NVL"], 94),
        (["NVIDIA GH200 480GB"], None),
        (["NVIDIA H100"], None),
        (["NVIDIA GPU"], None),
        (["NVIDIA L4", "NVIDIA H200"], None),
    ],
)
def test_nominal_sizes(names, gibibytes):
    assert nominal_bytes([Device(name=name) for name in names]) == (gibibytes and gibibytes << 30)
