import pytest
import torch

from engine.contract import Weight
from engine_neuron._dynamo import SimulatedDevice


def test_top_k_takes_exactly_k_among_equal_and_infinite_values(configure):
    x = torch.tensor([[[-3, 7, -1, 2], [5, 5, 5, 5], [-torch.inf, -torch.inf, 0, -torch.inf]]])
    found = SimulatedDevice(configure()).ops().top_k_mask(x, 2)
    assert found.tolist() == [[[0, 1, 0, 1], [1, 1, 0, 0], [1, 0, 1, 0]]]


@pytest.mark.parametrize("op", ["matrix", "float32_constant", "expert_matrices", "head_matrices"])
def test_every_weight_counts_against_the_cores_memory(configure, op):
    device = SimulatedDevice(configure())
    getattr(device.ops(), op)(Weight(name="w", shape=(2, 3), read=lambda: torch.ones(2, 3)))
    assert device.weight_bytes == 24
