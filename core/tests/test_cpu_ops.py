import os
import subprocess
import sys

import pytest
import torch

from engine.cpu._ops import CpuOps


@pytest.mark.parametrize("tokens", [1, 5, 48, 49])
@pytest.mark.parametrize("outputs", [32, 96, 50])
@pytest.mark.parametrize("biased", [False, True])
def test_each_way_of_multiplying_gives_the_plain_product(tokens, outputs, biased):
    generator = torch.Generator().manual_seed(0)
    x, matrix, bias = (
        torch.randn(*shape, generator=generator)
        for shape in [(tokens, 24), (outputs, 24), [outputs]]
    )
    found = CpuOps(device=None).linear(x, matrix, bias if biased else None)
    torch.testing.assert_close(found, x @ matrix.T + bias * biased)
    assert found.stride(-1) == 1


@pytest.mark.slow
def test_memory_does_not_grow_with_each_new_number_of_tokens():
    code = """
import psutil, torch, types
from engine.cpu._ops import ops_for
from engine.sdk import TorchDevice
ops, sizes = ops_for(TorchDevice(types.SimpleNamespace(dtype="float32"))), []
for tokens in range(50, 650):
    ops.linear(torch.ones(tokens, 64), torch.ones(96, 64), None)
    sizes.append(psutil.Process().memory_info().rss)
print(sizes[-1] - sizes[100])
"""
    own = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name}
    assert int(subprocess.check_output([sys.executable, "-c", code], env=own)) < 30 << 20
