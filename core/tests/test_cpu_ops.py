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
